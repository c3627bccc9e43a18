; What the thread pool does about signals: it lets Python's handlers run during a long launch, and names the
; kernel that crashes. This is compiled together with `pool.ll`.

; The `struct sigaction` that each signal had before ours, by its number.
@terrazzo_pool_previous = global [32 x [256 x i8]] zeroinitializer, align 16
; The thread that runs Python's signal handlers.
@terrazzo_pool_main_thread = global i64 0
; The exception that one of them raised, until `terrazzo_pool_reraise`.
@raised = internal global [3 x ptr] zeroinitializer

; Nanoseconds between two runs of Python's signal handlers.
@attention_span = internal constant i64 50000000

declare i64 @pthread_self()
declare i64 @write(i32, ptr, i64)
declare i64 @strlen(ptr)
declare ptr @signal(i32, ptr)
declare i32 @raise(i32)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_Restore(ptr, ptr, ptr)

; The pool's `terrazzo_pool_on_poll`. A short launch never waits for the GIL: the first call only sets the clock.
define void @terrazzo_pool_attend(ptr %l) {
entry:
  %error.at = getelementptr %Launch, ptr %l, i64 0, i32 7
  %due.at = getelementptr %Launch, ptr %l, i64 0, i32 10
  %thread = call i64 @pthread_self()
  %main = load i64, ptr @terrazzo_pool_main_thread
  %is.main = icmp eq i64 %thread, %main
  br i1 %is.main, label %look, label %done
look:
  %time = call i64 @now()
  %due = load i64, ptr %due.at
  %early = icmp slt i64 %time, %due
  br i1 %early, label %done, label %rewind
rewind:
  %span = load i64, ptr @attention_span
  %due.next = add i64 %time, %span
  store i64 %due.next, ptr %due.at
  %is.first = icmp eq i64 %due, 0
  %earlier = load atomic i32, ptr %error.at monotonic, align 4
  %is.interrupted = icmp eq i32 %earlier, -4
  %skips = or i1 %is.first, %is.interrupted
  br i1 %skips, label %done, label %handle
handle:
  %interrupted = call i1 @run_python_handlers()
  br i1 %interrupted, label %stop, label %done
stop:
  store atomic i32 -4, ptr %error.at monotonic, align 4
  br label %done
done:
  ret void
}

; Whether a handler raised. It may launch kernels of its own, so this launch's scratch memory is put aside.
define internal i1 @run_python_handlers() {
entry:
  %scratch.key = load i32, ptr @scratch_key
  %launch.key = load i32, ptr @launch_key
  %scratch = call ptr @pthread_getspecific(i32 %scratch.key)
  %l = call ptr @pthread_getspecific(i32 %launch.key)
  call i32 @pthread_setspecific(i32 %scratch.key, ptr null)
  call i32 @pthread_setspecific(i32 %launch.key, ptr null)
  %gil = call i32 @PyGILState_Ensure()
  %status = call i32 @PyErr_CheckSignals()
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %keep, label %done
keep:
  call void @PyErr_Fetch(ptr @raised, ptr getelementptr (ptr, ptr @raised, i64 1), ptr getelementptr (ptr, ptr @raised, i64 2))
  br label %done
done:
  call void @PyGILState_Release(i32 %gil)
  %theirs = call ptr @pthread_getspecific(i32 %scratch.key)
  call void @free(ptr %theirs)
  call i32 @pthread_setspecific(i32 %scratch.key, ptr %scratch)
  call i32 @pthread_setspecific(i32 %launch.key, ptr %l)
  ret i1 %failed
}

; Called with the GIL, after a launch that returned -4.
define void @terrazzo_pool_reraise() {
  %type = load ptr, ptr @raised
  %value = load ptr, ptr getelementptr (ptr, ptr @raised, i64 1)
  %traceback = load ptr, ptr getelementptr (ptr, ptr @raised, i64 2)
  store [3 x ptr] zeroinitializer, ptr @raised
  call void @PyErr_Restore(ptr %type, ptr %value, ptr %traceback)
  ret void
}

; The handler of fatal signals. It only speaks: what becomes of the process is up to the previous handler.
define void @terrazzo_pool_crashed(i32 %number, ptr %info, ptr %context) {
entry:
  %key = load i32, ptr @launch_key
  %l = call ptr @pthread_getspecific(i32 %key)
  %elsewhere = icmp eq ptr %l, null
  br i1 %elsewhere, label %pass.on, label %claim
claim:
  %told.at = getelementptr %Launch, ptr %l, i64 0, i32 11
  %told = atomicrmw umax ptr %told.at, i32 1 acq_rel
  %is.first = icmp eq i32 %told, 0
  br i1 %is.first, label %tell, label %listen
tell:
  %k = load ptr, ptr %l
  %text.at = getelementptr %Kernel, ptr %k, i64 0, i32 5
  %text = load ptr, ptr %text.at
  %length = call i64 @strlen(ptr %text)
  call i64 @write(i32 2, ptr %text, i64 %length)
  store atomic i32 2, ptr %told.at release, align 4
  br label %pass.on
listen:
  %state = load atomic i32, ptr %told.at acquire, align 4
  %said = icmp eq i32 %state, 2
  br i1 %said, label %pass.on, label %listen
pass.on:
  %action = getelementptr [256 x i8], ptr @terrazzo_pool_previous, i32 %number
  %handler = load ptr, ptr %action
  %is.function = icmp ugt ptr %handler, inttoptr (i64 1 to ptr)
  br i1 %is.function, label %chain, label %die
chain:
  call void %handler(i32 %number, ptr %info, ptr %context)
  ret void
die:
  call ptr @signal(i32 %number, ptr null)
  call i32 @raise(i32 %number)
  ret void
}
