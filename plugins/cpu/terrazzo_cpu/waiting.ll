; Programs that wait for programs that have not started. This is compiled together with `pool.ll`.
;
; A loop that may be waiting calls `terrazzo_pool_wait` now and then. Once every running program is stuck in
; one, as many again are started, each on a helper thread that ends with it.
;
; A program could free another only before it began to wait, or ended. Either starts a new epoch, and a
; program counts as stuck when it has gone on waiting from one call to the next within the present epoch.

; About as many programs as the largest GPUs keep resident.
@most_helpers = internal constant i32 8192

; %mark belongs to the loop, which starts it at 0. It holds the epoch of the last call, plus 1 if the program
; was counted in that. Epochs are even. The result is that of a poll.
define i32 @terrazzo_pool_wait(ptr %mark) {
entry:
  %key = load i32, ptr @launch_key
  %l = call ptr @pthread_getspecific(i32 %key)
  %slices.at = getelementptr %Launch, ptr %l, i64 0, i32 6
  %helpers.at = getelementptr %Launch, ptr %l, i64 0, i32 13
  %epoch.at = getelementptr %Launch, ptr %l, i64 0, i32 14
  %stuck.at = getelementptr %Launch, ptr %l, i64 0, i32 15
  call i32 @pthread_mutex_lock(ptr @mutex)
  %seen = load i64, ptr %mark
  %is.new = icmp eq i64 %seen, 0
  br i1 %is.new, label %begin, label %compare
begin:
  call void @next_epoch(ptr %l)
  br label %compare
compare:
  %epoch = load i64, ptr %epoch.at
  %latest = call i64 @llvm.umax.i64(i64 %seen, i64 %epoch)
  store i64 %latest, ptr %mark
  %is.stuck = icmp eq i64 %seen, %epoch
  br i1 %is.stuck, label %count, label %leave
count:
  %counted = add i64 %epoch, 1
  store i64 %counted, ptr %mark
  %others = load i32, ptr %stuck.at
  %stuck = add i32 %others, 1
  store i32 %stuck, ptr %stuck.at
  ; A grid of one program gives out no slice, so nothing is started for it.
  %slices = load atomic i32, ptr %slices.at monotonic, align 4
  %helpers = load atomic i32, ptr %helpers.at monotonic, align 4
  %running = add i32 %slices, %helpers
  %all = icmp eq i32 %stuck, %running
  br i1 %all, label %relieve, label %leave
relieve:
  call void @start_helpers(ptr %l, i32 %running)
  call void @next_epoch(ptr %l)
  br label %leave
leave:
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @sched_yield()
  %status = call i32 @poll(ptr %l)
  ret i32 %status
}

; With @mutex held, as for @start_helpers.
define internal void @next_epoch(ptr %l) {
  %epoch.at = getelementptr %Launch, ptr %l, i64 0, i32 14
  %stuck.at = getelementptr %Launch, ptr %l, i64 0, i32 15
  %epoch = load i64, ptr %epoch.at
  %next = add i64 %epoch, 2
  store i64 %next, ptr %epoch.at
  store i32 0, ptr %stuck.at
  ret void
}

; Start %wanted, unless programs or threads run out.
define internal void @start_helpers(ptr %l, i32 %wanted) {
entry:
  %handle.at = alloca i64
  %total.at = getelementptr %Launch, ptr %l, i64 0, i32 4
  %counter.at = getelementptr %Launch, ptr %l, i64 0, i32 9
  %helpers.at = getelementptr %Launch, ptr %l, i64 0, i32 13
  %total = load i64, ptr %total.at
  %counter = load ptr, ptr %counter.at
  %taken = load atomic i64, ptr %counter monotonic, align 8
  %left = sub i64 %total, %taken
  %most = load i32, ptr @most_helpers
  %helpers = load atomic i32, ptr %helpers.at monotonic, align 4
  %room = sub i32 %most, %helpers
  %allowed = call i32 @llvm.smin.i32(i32 %wanted, i32 %room)
  %allowed.64 = sext i32 %allowed to i64
  %count = call i64 @llvm.smin.i64(i64 %allowed.64, i64 %left)
  br label %check
check:
  %started = phi i64 [0, %entry], [%started.next, %note]
  %short = icmp slt i64 %started, %count
  br i1 %short, label %start, label %done
start:
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @helper, ptr %l)
  %runs = icmp eq i32 %error, 0
  br i1 %runs, label %note, label %done
note:
  %handle = load i64, ptr %handle.at
  call i32 @pthread_detach(i64 %handle)
  atomicrmw add ptr %helpers.at, i32 1 monotonic
  %started.next = add i64 %started, 1
  br label %check
done:
  ret void
}

; Run the next program, if there still is one.
define internal ptr @helper(ptr %l) {
entry:
  %record.at = getelementptr %Launch, ptr %l, i64 0, i32 1
  %total.at = getelementptr %Launch, ptr %l, i64 0, i32 4
  %error.at = getelementptr %Launch, ptr %l, i64 0, i32 7
  %counter.at = getelementptr %Launch, ptr %l, i64 0, i32 9
  %helpers.at = getelementptr %Launch, ptr %l, i64 0, i32 13
  %k = load ptr, ptr %l
  %slice.at = getelementptr %Kernel, ptr %k, i64 0, i32 2
  %slice = load i64, ptr %slice.at
  %scratch = call ptr @scratch(i64 %slice)
  %refused = icmp eq ptr %scratch, null
  br i1 %refused, label %no.memory, label %take
no.memory:
  %attempt = cmpxchg ptr %error.at, i32 0, i32 -3 monotonic monotonic
  %is.first = extractvalue {i32, i1} %attempt, 1
  br i1 %is.first, label %record, label %leave
record:
  %r = load ptr, ptr %record.at
  %detail.at = getelementptr %Record, ptr %r, i64 0, i32 2
  store i64 %slice, ptr %detail.at
  br label %leave
take:
  %total = load i64, ptr %total.at
  %counter = load ptr, ptr %counter.at
  %program = atomicrmw add ptr %counter, i64 1 monotonic
  %any = icmp slt i64 %program, %total
  br i1 %any, label %serve, label %leave
serve:
  %end = add i64 %program, 1
  call void @run(ptr %l, ptr %scratch, i64 %program, i64 %end)
  br label %leave
leave:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call void @next_epoch(ptr %l)
  atomicrmw sub ptr %helpers.at, i32 1 release ; after which the launch may be gone
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret ptr null
}
