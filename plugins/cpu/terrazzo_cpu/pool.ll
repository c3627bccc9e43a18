; The thread pool. It holds no GIL.
;
; The grid is cut into a part for each thread, so that the same thread meets the same data from one launch to
; the next. A thread that has finished its part helps with the others. Programs that may wait for earlier ones
; must start in increasing order, so their grid is a single part. Those that may wait for any other are also
; taken one at a time, which leaves the rest to the helpers of `waiting.ll`.
;
; A launch offers seats, and a worker joins by taking one. When the programs run out, the caller withdraws
; the seats that are left, so it never waits for a worker that was slow to wake.

; What `pool.py` knows of a loaded kernel.
%Kernel = type {
  ptr, ; 0 its function
  i64, ; 1 nanoseconds per program, as last measured
  i64, ; 2 bytes of scratch memory for each thread
  i64, ; 3 whether all programs must run at once
  i64, ; 4 1 if they must start in order, and 2 if they may also wait for later ones
  ptr  ; 5 what to say if it crashes
}

; The record of `terrazzo.plugin.NativeEntry`. The kernel's arguments follow it.
%Record = type {
  [3 x i64], ; 0 grid
  i64,       ; 1 threads
  i64        ; 2 on failure, the program whose assertion failed; or the threads or bytes that were lacking
}

; What the threads of one launch share.
%Launch = type {
  ptr,       ; 0 kernel
  ptr,       ; 1 record
  ptr,       ; 2 scratch memory, a slice for each thread
  [3 x i32], ; 3 grid
  i64,       ; 4 programs in the grid
  i64,       ; 5 how many of them ran before the launch was shared
  i32,       ; 6 slices given out
  i32,       ; 7 the number of an assertion that failed, or -4 after an interrupt
  i64,       ; 8 parts
  ptr,       ; 9 for each part, on a cache line of its own, how many of its programs are taken
  i64,       ; 10 when Python's signal handlers are next to run
  i32,       ; 11 1 while a crash is being reported, and 2 after that
  i32,       ; 12 threads that have finished
  i32,       ; 13 helpers that are running
  i64,       ; 14 the epoch of `waiting.ll`
  i32,       ; 15 programs that are stuck in this epoch
  [8 x i64]  ; 16 the caller's floating-point environment
}

; GOMP_parallel and omp_get_thread_num, if OpenMP's threads are to be borrowed.
@terrazzo_pool_openmp = global [2 x ptr] zeroinitializer
; Null, or a function that is given the launch at each poll, and may set its error.
@terrazzo_pool_on_poll = global ptr null
@scratch_key = internal global i32 0
; Holds the launch whose programs a thread is running.
@launch_key = internal global i32 0
@busy = internal global i32 0, align 64
@none = internal constant i32 0
@workers = internal global i32 0
@launch = internal global ptr null, align 64
@seats = internal global i32 0
@finished = internal global i32 0, align 64
@sleepers = internal global i32 0, align 64
@mutex = internal global [64 x i8] zeroinitializer, align 64
@wakeup = internal global [64 x i8] zeroinitializer, align 64

; Less work than this, in nanoseconds, is done sooner than it is shared out.
@worth_sharing = internal constant i64 6000
; How long an idle worker watches for the next launch before it sleeps.
@patience = internal constant i64 100000

declare i32 @clock_gettime(i32, ptr)
declare i32 @fegetenv(ptr)
declare i32 @fesetenv(ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @pthread_key_create(ptr, ptr)
declare ptr @pthread_getspecific(i32)
declare i32 @pthread_setspecific(i32, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, i64)
declare i32 @pthread_detach(i64)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

define void @terrazzo_pool_start() {
  call i32 @pthread_key_create(ptr @scratch_key, ptr @free)
  call i32 @pthread_key_create(ptr @launch_key, ptr null)
  call void @terrazzo_pool_reset()
  ret void
}

; The child of a fork has neither our workers nor OpenMP's.
define void @terrazzo_pool_reset() {
  store ptr null, ptr @terrazzo_pool_openmp
  store i32 0, ptr @busy
  store i32 0, ptr @workers
  store i32 0, ptr @seats
  store i32 0, ptr @sleepers
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  ret void
}

define internal i64 @now() {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 1, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}

; The status with which a launch must end, or 0 if it may go on.
define internal i32 @poll(ptr %l) {
entry:
  %hook = load ptr, ptr @terrazzo_pool_on_poll
  %none = icmp eq ptr %hook, null
  br i1 %none, label %answer, label %ask
ask:
  call void %hook(ptr %l)
  br label %answer
answer:
  %error.at = getelementptr %Launch, ptr %l, i64 0, i32 7
  %error = load atomic i32, ptr %error.at monotonic, align 4
  ret i32 %error
}

; What a kernel's long loops call: see `polling.py`.
define i32 @terrazzo_pool_poll() {
  %key = load i32, ptr @launch_key
  %l = call ptr @pthread_getspecific(i32 %key)
  %status = call i32 @poll(ptr %l)
  ret i32 %status
}

; Run the programs from %first up to %end, which is greater, and poll after every 128th.
define internal void @run(ptr %l, ptr %scratch, i64 %first, i64 %end) {
entry:
  %k = load ptr, ptr %l
  %kernel = load ptr, ptr %k
  %record.at = getelementptr %Launch, ptr %l, i64 0, i32 1
  %r = load ptr, ptr %record.at
  %args = getelementptr %Record, ptr %r, i64 1
  %grid = getelementptr %Launch, ptr %l, i64 0, i32 3
  %height.at = getelementptr i32, ptr %grid, i64 1
  %width = load i32, ptr %grid
  %height = load i32, ptr %height.at
  %width.64 = zext i32 %width to i64
  %height.64 = zext i32 %height to i64
  %x.64 = urem i64 %first, %width.64
  %rows = udiv i64 %first, %width.64
  %y.64 = urem i64 %rows, %height.64
  %z.64 = udiv i64 %rows, %height.64
  %x.first = trunc i64 %x.64 to i32
  %y.first = trunc i64 %y.64 to i32
  %z.first = trunc i64 %z.64 to i32
  %key = load i32, ptr @launch_key
  call i32 @pthread_setspecific(i32 %key, ptr %l)
  br label %batch
batch:
  %number.from = phi i64 [%first, %entry], [%number.next, %pause]
  %x.from = phi i32 [%x.first, %entry], [%x.next, %pause]
  %y.from = phi i32 [%y.first, %entry], [%y.next, %pause]
  %z.from = phi i32 [%z.first, %entry], [%z.next, %pause]
  %number.last = or i64 %number.from, 127
  %number.limit = add i64 %number.last, 1
  %number.to = call i64 @llvm.smin.i64(i64 %number.limit, i64 %end)
  br label %program
program:
  %number = phi i64 [%number.from, %batch], [%number.next, %advance]
  %x = phi i32 [%x.from, %batch], [%x.next, %advance]
  %y = phi i32 [%y.from, %batch], [%y.next, %advance]
  %z = phi i32 [%z.from, %batch], [%z.next, %advance]
  %status = call i32 %kernel(ptr %args, ptr %scratch, ptr %grid, i32 %x, i32 %y, i32 %z)
  %passed = icmp eq i32 %status, 0
  br i1 %passed, label %advance, label %failed
advance:
  %x.more = add i32 %x, 1
  %row.ends = icmp eq i32 %x.more, %width
  %x.next = select i1 %row.ends, i32 0, i32 %x.more
  %y.carry = zext i1 %row.ends to i32
  %y.more = add i32 %y, %y.carry
  %plane.ends = icmp eq i32 %y.more, %height
  %y.next = select i1 %plane.ends, i32 0, i32 %y.more
  %z.carry = zext i1 %plane.ends to i32
  %z.next = add i32 %z, %z.carry
  %number.next = add i64 %number, 1
  %more = icmp slt i64 %number.next, %number.to
  br i1 %more, label %program, label %between
between:
  %is.round = icmp eq i64 %number.to, %number.limit
  br i1 %is.round, label %pause, label %done
pause:
  %verdict = call i32 @poll(ptr %l)
  %may = icmp eq i32 %verdict, 0
  %some = icmp slt i64 %number.next, %end
  %goes.on = and i1 %may, %some
  br i1 %goes.on, label %batch, label %done
failed:
  %error.at = getelementptr %Launch, ptr %l, i64 0, i32 7
  %attempt = cmpxchg ptr %error.at, i32 0, i32 %status monotonic monotonic
  %is.first = extractvalue {i32, i1} %attempt, 1
  br i1 %is.first, label %record, label %done
record:
  %culprit.at = getelementptr %Record, ptr %r, i64 0, i32 2
  store i64 %number, ptr %culprit.at
  br label %done
done:
  call i32 @pthread_setspecific(i32 %key, ptr null)
  ret void
}

; Take runs of a part's programs until none is left, and return how many that was. Runs get shorter toward
; the end, so that threads finish together.
define internal i64 @drain(ptr %l, ptr %scratch, i64 %part, i64 %shares) {
entry:
  %total.at = getelementptr %Launch, ptr %l, i64 0, i32 4
  %skipped.at = getelementptr %Launch, ptr %l, i64 0, i32 5
  %error.at = getelementptr %Launch, ptr %l, i64 0, i32 7
  %parts.at = getelementptr %Launch, ptr %l, i64 0, i32 8
  %counters.at = getelementptr %Launch, ptr %l, i64 0, i32 9
  %total = load i64, ptr %total.at
  %skipped = load i64, ptr %skipped.at
  %parts = load i64, ptr %parts.at
  %counters = load ptr, ptr %counters.at
  %counter = getelementptr [8 x i64], ptr %counters, i64 %part
  %all.but.one = sub i64 %parts, 1
  %rounded = add i64 %total, %all.but.one
  %size = udiv i64 %rounded, %parts
  %from = mul i64 %size, %part
  %to = add i64 %from, %size
  %start = call i64 @llvm.smax.i64(i64 %from, i64 %skipped)
  %stop = call i64 @llvm.smin.i64(i64 %to, i64 %total)
  %programs = sub i64 %stop, %start
  br label %look
look:
  %count = phi i64 [0, %entry], [%count.next, %taken]
  %seen = load atomic i64, ptr %counter monotonic, align 8
  %left = sub i64 %programs, %seen
  %error = load atomic i32, ptr %error.at monotonic, align 4
  %some = icmp sgt i64 %left, 0
  %sound = icmp eq i32 %error, 0
  %goes.on = and i1 %some, %sound
  br i1 %goes.on, label %take, label %done
take:
  %share = udiv i64 %left, %shares
  %length = call i64 @llvm.smax.i64(i64 %share, i64 1)
  %before = atomicrmw add ptr %counter, i64 %length monotonic
  %first = add i64 %start, %before
  %any = icmp slt i64 %first, %stop
  br i1 %any, label %taken, label %done
taken:
  %limit = add i64 %first, %length
  %end = call i64 @llvm.smin.i64(i64 %limit, i64 %stop)
  call void @run(ptr %l, ptr %scratch, i64 %first, i64 %end)
  %ran = sub i64 %end, %first
  %count.next = add i64 %count, %ran
  br label %look
done:
  ret i64 %count
}

; One thread's work: every part, starting from its own.
define internal void @work(ptr %l, i64 %thread) {
entry:
  %k = load ptr, ptr %l
  %record.at = getelementptr %Launch, ptr %l, i64 0, i32 1
  %r = load ptr, ptr %record.at
  %arena.at = getelementptr %Launch, ptr %l, i64 0, i32 2
  %slices.at = getelementptr %Launch, ptr %l, i64 0, i32 6
  %parts.at = getelementptr %Launch, ptr %l, i64 0, i32 8
  %slice.at = getelementptr %Kernel, ptr %k, i64 0, i32 2
  %threads.at = getelementptr %Record, ptr %r, i64 0, i32 1
  %arena = load ptr, ptr %arena.at
  %parts = load i64, ptr %parts.at
  %slice = load i64, ptr %slice.at
  %threads = load i64, ptr %threads.at
  %slot = atomicrmw add ptr %slices.at, i32 1 monotonic
  %slot.64 = zext i32 %slot to i64
  %offset = mul i64 %slot.64, %slice
  %scratch = getelementptr i8, ptr %arena, i64 %offset
  %rivals = udiv i64 %threads, %parts
  %few.shares = mul i64 %rivals, 3
  %waits = call i1 @may_wait(ptr %k)
  %shares = select i1 %waits, i64 -1, i64 %few.shares
  %started = call i64 @now()
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%visited.next, %visit]
  %count = phi i64 [0, %entry], [%count.next, %visit]
  %turn = add i64 %thread, %visited
  %part = urem i64 %turn, %parts
  %ran = call i64 @drain(ptr %l, ptr %scratch, i64 %part, i64 %shares)
  %count.next = add i64 %count, %ran
  %visited.next = add i64 %visited, 1
  %more = icmp ult i64 %visited.next, %parts
  br i1 %more, label %visit, label %exhausted
exhausted:
  %is.first = icmp eq i32 %slot, 0
  %did.work = icmp sgt i64 %count.next, 0
  %reports = and i1 %is.first, %did.work
  br i1 %reports, label %report, label %done
report:
  call i64 @record_cost(ptr %l, i64 %started, i64 %count.next)
  br label %done
done:
  ret void
}

; The same on another thread than the caller's, in the caller's floating-point mode.
define internal void @work_as_caller(ptr %l, i64 %thread) {
  %own = alloca [8 x i64], align 16
  %callers = getelementptr %Launch, ptr %l, i64 0, i32 16
  call i32 @fegetenv(ptr %own)
  call i32 @fesetenv(ptr %callers)
  call void @work(ptr %l, i64 %thread)
  call i32 @fesetenv(ptr %own)
  ret void
}

define internal i1 @may_wait(ptr %k) {
  %order.at = getelementptr %Kernel, ptr %k, i64 0, i32 4
  %order = load i64, ptr %order.at
  %waits = icmp eq i64 %order, 2
  ret i1 %waits
}

; The caller waits for the others here, where it can poll, and not in OpenMP's barrier. A thread that has
; no slice by then will find no program left.
define internal void @work_in_openmp(ptr %l) {
entry:
  %ask = load ptr, ptr getelementptr (ptr, ptr @terrazzo_pool_openmp, i64 1)
  %thread = call i32 %ask()
  %thread.64 = zext i32 %thread to i64
  %finished.at = getelementptr %Launch, ptr %l, i64 0, i32 12
  %is.caller = icmp eq i32 %thread, 0
  br i1 %is.caller, label %lead, label %follow
follow:
  call void @work_as_caller(ptr %l, i64 %thread.64)
  atomicrmw add ptr %finished.at, i32 1 release
  br label %done
lead:
  call void @work(ptr %l, i64 0)
  atomicrmw add ptr %finished.at, i32 1 release
  %slices.at = getelementptr %Launch, ptr %l, i64 0, i32 6
  call void @await(ptr %l, ptr %finished.at, ptr %slices.at)
  br label %done
done:
  ret void
}

; Wait until as many threads have finished as have joined.
define internal void @await(ptr %l, ptr %finished.at, ptr %joined.at) {
entry:
  br label %wait
wait:
  %spins = phi i32 [0, %entry], [%spins.next, %spin], [%spins.next, %yield], [%spins, %nap]
  %finished = load atomic i32, ptr %finished.at acquire, align 4
  %joined = load atomic i32, ptr %joined.at monotonic, align 4
  %all = icmp eq i32 %finished, %joined
  br i1 %all, label %done, label %spin
spin:
  %spins.next = add i32 %spins, 1
  %early = icmp ult i32 %spins, 4000
  br i1 %early, label %wait, label %yield
yield:
  call i32 @sched_yield()
  call i32 @poll(ptr %l)
  %long = icmp ugt i32 %spins, 20000
  br i1 %long, label %nap, label %wait
nap:
  call i32 @usleep(i32 50)
  br label %wait
done:
  ret void
}

define internal i64 @record_cost(ptr %l, i64 %started, i64 %programs) {
  %ended = call i64 @now()
  %elapsed = sub i64 %ended, %started
  %each = udiv i64 %elapsed, %programs
  %cost = add i64 %each, 1
  %k = load ptr, ptr %l
  %cost.at = getelementptr %Kernel, ptr %k, i64 0, i32 1
  store atomic i64 %cost, ptr %cost.at monotonic, align 8
  ret i64 %cost
}

define internal ptr @worker(i64 %thread) {
entry:
  br label %idle
idle:
  %since = call i64 @now()
  br label %watch
watch:
  %free = load atomic i32, ptr @seats acquire, align 4
  %offered = icmp sgt i32 %free, 0
  br i1 %offered, label %sit, label %wait
wait:
  %time = call i64 @now()
  %waited = sub i64 %time, %since
  %patience = load i64, ptr @patience
  %tired = icmp sgt i64 %waited, %patience
  br i1 %tired, label %lie.down, label %watch
lie.down:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i32 1 seq_cst
  %late = load atomic i32, ptr @seats seq_cst, align 4
  %none = icmp eq i32 %late, 0
  br i1 %none, label %sleep, label %get.up
sleep:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %get.up
get.up:
  atomicrmw sub ptr @sleepers, i32 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  br label %idle
sit:
  %fewer = sub i32 %free, 1
  %attempt = cmpxchg ptr @seats, i32 %free, i32 %fewer acq_rel monotonic
  %seated = extractvalue {i32, i1} %attempt, 1
  br i1 %seated, label %serve, label %watch
serve:
  %l = load ptr, ptr @launch
  call void @work_as_caller(ptr %l, i64 %thread)
  atomicrmw add ptr @finished, i32 1 release
  br label %idle
}

; Start workers until there are %wanted, or the system refuses.
define internal void @hire(i32 %wanted) {
entry:
  %handle.at = alloca i64
  br label %check
check:
  %have = load i32, ptr @workers
  %short = icmp slt i32 %have, %wanted
  br i1 %short, label %start, label %done
start:
  %more = add i32 %have, 1
  %thread = zext i32 %more to i64
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @worker, i64 %thread)
  %started = icmp eq i32 %error, 0
  br i1 %started, label %count, label %done
count:
  %handle = load i64, ptr %handle.at
  call i32 @pthread_detach(i64 %handle)
  store i32 %more, ptr @workers
  br label %check
done:
  ret void
}

; Share the rest of a launch with this pool's workers. If another thread has them, work alone.
define internal void @share(ptr %l, i32 %threads, i1 %together) {
entry:
  %joined.at = alloca i32
  br label %claim
claim:
  %was.busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %mine = icmp eq i32 %was.busy, 0
  br i1 %mine, label %offer, label %occupied
occupied:
  br i1 %together, label %queue, label %alone
queue:
  call i32 @usleep(i32 20)
  %verdict = call i32 @poll(ptr %l)
  %may = icmp eq i32 %verdict, 0
  br i1 %may, label %claim, label %give.up
give.up:
  ret void
alone:
  call void @work(ptr %l, i64 0)
  ret void
offer:
  %helpers = sub i32 %threads, 1
  call void @hire(i32 %helpers)
  store ptr %l, ptr @launch
  store atomic i32 0, ptr @finished monotonic, align 4
  store atomic i32 %helpers, ptr @seats seq_cst, align 4
  %asleep = load atomic i32, ptr @sleepers seq_cst, align 4
  %must.wake = icmp ne i32 %asleep, 0
  br i1 %must.wake, label %wake, label %join.in
wake:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  br label %join.in
join.in:
  call void @work(ptr %l, i64 0)
  %unused = atomicrmw xchg ptr @seats, i32 0 acq_rel
  %joined = sub i32 %helpers, %unused
  store i32 %joined, ptr %joined.at
  call void @await(ptr %l, ptr @finished, ptr %joined.at)
  store atomic i32 0, ptr @busy release, align 4
  ret void
}

define internal i1 @is_small(i64 %cost, i64 %programs) {
  %each = call i64 @llvm.umin.i64(i64 %cost, i64 1000000)
  %count = call i64 @llvm.umin.i64(i64 %programs, i64 1000000)
  %work = mul i64 %each, %count
  %worth = load i64, ptr @worth_sharing
  %small = icmp ult i64 %work, %worth
  ret i1 %small
}

; The calling thread's scratch memory, grown to %bytes, or null. Its size is kept in the line before it.
define internal ptr @scratch(i64 %bytes) {
entry:
  %key = load i32, ptr @scratch_key
  %old = call ptr @pthread_getspecific(i32 %key)
  %none = icmp eq ptr %old, null
  br i1 %none, label %grow, label %measure
measure:
  %size = load i64, ptr %old
  %enough = icmp uge i64 %size, %bytes
  br i1 %enough, label %have, label %grow
grow:
  call void @free(ptr %old)
  %padded = add i64 %bytes, 4096
  %new = call ptr @aligned_alloc(i64 64, i64 %padded)
  call i32 @pthread_setspecific(i32 %key, ptr %new)
  %refused = icmp eq ptr %new, null
  br i1 %refused, label %lack, label %note
note:
  store i64 %bytes, ptr %new
  br label %have
have:
  %block = phi ptr [%old, %measure], [%new, %note]
  %start = getelementptr i8, ptr %block, i64 64
  ret ptr %start
lack:
  ret ptr null
}

; Run a launch to its end. Returns 0, the number of an assertion that failed, or one of the negative
; numbers that `pool.py` names.
; A grid that was small last time starts on the calling thread, and a part of it is timed in case it has grown.
define i32 @terrazzo_pool_launch(ptr %k, ptr %r) {
entry:
  %l = alloca %Launch, align 64
  %counters = alloca [64 x [8 x i64]], align 64
  store %Launch zeroinitializer, ptr %l
  %cost.at = getelementptr %Kernel, ptr %k, i64 0, i32 1
  %slice.at = getelementptr %Kernel, ptr %k, i64 0, i32 2
  %together.at = getelementptr %Kernel, ptr %k, i64 0, i32 3
  %threads.at = getelementptr %Record, ptr %r, i64 0, i32 1
  %detail.at = getelementptr %Record, ptr %r, i64 0, i32 2
  %record.at = getelementptr %Launch, ptr %l, i64 0, i32 1
  %scratch.at = getelementptr %Launch, ptr %l, i64 0, i32 2
  %grid.at = getelementptr %Launch, ptr %l, i64 0, i32 3
  %total.at = getelementptr %Launch, ptr %l, i64 0, i32 4
  %next.at = getelementptr %Launch, ptr %l, i64 0, i32 5
  %error.at = getelementptr %Launch, ptr %l, i64 0, i32 7
  %grid = load <3 x i64>, ptr %r, align 8
  %grid.32 = trunc <3 x i64> %grid to <3 x i32>
  %grid.128 = zext <3 x i64> %grid to <3 x i128>
  %total.128 = call i128 @llvm.vector.reduce.mul.v3i128(<3 x i128> %grid.128)
  %total = trunc i128 %total.128 to i64
  %slice = load i64, ptr %slice.at
  %threads.64 = load i64, ptr %threads.at
  %threads = trunc i64 %threads.64 to i32
  %together.64 = load i64, ptr %together.at
  %together = icmp ne i64 %together.64, 0
  store ptr %k, ptr %l
  store ptr %r, ptr %record.at
  store <3 x i32> %grid.32, ptr %grid.at, align 4
  store i64 %total, ptr %total.at
  %countable = icmp ult i128 %total.128, u0x4000000000000000
  br i1 %countable, label %count.threads, label %too.many.programs
too.many.programs:
  ret i32 -1
count.threads:
  %outnumbered = icmp ugt i64 %total, %threads.64
  %cannot.meet = and i1 %together, %outnumbered
  br i1 %cannot.meet, label %too.few.threads, label %allocate
too.few.threads:
  store i64 %threads.64, ptr %detail.at
  ret i32 -2
allocate:
  %bytes = mul i64 %slice, %threads.64
  %scratch = call ptr @scratch(i64 %bytes)
  store ptr %scratch, ptr %scratch.at
  %refused = icmp eq ptr %scratch, null
  br i1 %refused, label %no.memory, label %choose
no.memory:
  store i64 %bytes, ptr %detail.at
  ret i32 -3
choose:
  %one.thread = icmp eq i32 %threads, 1
  %one.program = icmp eq i64 %total, 1
  %waits = call i1 @may_wait(ptr %k)
  %never.waits = xor i1 %waits, true
  %one.by.one = and i1 %one.thread, %never.waits
  %serial = or i1 %one.by.one, %one.program
  br i1 %serial, label %rest, label %estimate
estimate:
  %cost = load atomic i64, ptr %cost.at monotonic, align 8
  %was.small = call i1 @is_small(i64 %cost, i64 %total)
  %may.be.serial = select i1 %together, i1 false, i1 %was.small
  %probes = and i1 %may.be.serial, %never.waits
  br i1 %probes, label %probe, label %parallel
probe:
  %eighth = lshr i64 %total, 3
  %probed = add i64 %eighth, 1
  store i64 %probed, ptr %next.at
  %started = call i64 @now()
  call void @run(ptr %l, ptr %scratch, i64 0, i64 %probed)
  %measured = call i64 @record_cost(ptr %l, i64 %started, i64 %probed)
  %is.small = call i1 @is_small(i64 %measured, i64 %total)
  br i1 %is.small, label %rest, label %parallel
rest:
  %next = load i64, ptr %next.at
  %some = icmp slt i64 %next, %total
  %failure = load i32, ptr %error.at
  %sound = icmp eq i32 %failure, 0
  %goes.on = and i1 %some, %sound
  br i1 %goes.on, label %finish, label %done
finish:
  call void @run(ptr %l, ptr %scratch, i64 %next, i64 %total)
  br label %done
parallel:
  %ordered.at = getelementptr %Kernel, ptr %k, i64 0, i32 4
  %parts.at = getelementptr %Launch, ptr %l, i64 0, i32 8
  %counters.at = getelementptr %Launch, ptr %l, i64 0, i32 9
  %ordered.64 = load i64, ptr %ordered.at
  %ordered = icmp ne i64 %ordered.64, 0
  %most.parts = select i1 %ordered, i64 1, i64 64
  %parts = call i64 @llvm.umin.i64(i64 %threads.64, i64 %most.parts)
  %counter.bytes = mul i64 %parts, 64
  call void @llvm.memset.p0.i64(ptr %counters, i8 0, i64 %counter.bytes, i1 false)
  store i64 %parts, ptr %parts.at
  store ptr %counters, ptr %counters.at
  %is.brief = and i1 %may.be.serial, %waits
  %stays = or i1 %one.thread, %is.brief
  br i1 %stays, label %this.thread, label %many.threads
this.thread:
  call void @work(ptr %l, i64 0)
  br label %outlast
many.threads:
  %environment = getelementptr %Launch, ptr %l, i64 0, i32 16
  call i32 @fegetenv(ptr %environment)
  %openmp = load ptr, ptr @terrazzo_pool_openmp
  %own = icmp eq ptr %openmp, null
  br i1 %own, label %own.threads, label %borrowed.threads
own.threads:
  call void @share(ptr %l, i32 %threads, i1 %together)
  br label %outlast
borrowed.threads:
  call void %openmp(ptr @work_in_openmp, ptr %l, i32 %threads, i32 0)
  br label %outlast
outlast:
  %helpers.at = getelementptr %Launch, ptr %l, i64 0, i32 13
  call void @await(ptr %l, ptr %helpers.at, ptr @none)
  br label %done
done:
  %error = load i32, ptr %error.at
  ret i32 %error
}
