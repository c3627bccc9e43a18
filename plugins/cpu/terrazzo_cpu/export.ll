; Launching one kernel from C, on the pool of `pool.ll`, which comes before this text.
; `export.py` adds @terrazzo.kernel, @terrazzo.prints, @terrazzo.needs and @terrazzo.features.

@terrazzo_pool_once = global i32 0
@terrazzo_pool_cores = global i64 1

declare i32 @pthread_once(ptr, ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @fflush(ptr)
; Weak, so that nothing more need be linked: a program that lacks them cannot unload a library either.
declare extern_weak i32 @dladdr(ptr, ptr)
declare extern_weak ptr @dlopen(ptr, i32)

; The pool's threads outlive a launch, so a shared library that holds their code must survive `dlclose`.
define internal void @stay_loaded() {
entry:
  %info = alloca [4 x ptr]
  %can.find = icmp ne ptr @dladdr, null
  %can.open = icmp ne ptr @dlopen, null
  %can = and i1 %can.find, %can.open
  br i1 %can, label %find, label %done
find:
  %status = call i32 @dladdr(ptr @stay_loaded, ptr %info)
  %found = icmp ne i32 %status, 0
  br i1 %found, label %pin, label %done
pin:
  %file = load ptr, ptr %info
  call ptr @dlopen(ptr %file, i32 u0x1005) ; RTLD_NODELETE, RTLD_NOLOAD and RTLD_LAZY
  br label %done
done:
  ret void
}

define internal void @begin() {
  call void @stay_loaded()
  %allowed = alloca <16 x i64>
  store <16 x i64> zeroinitializer, ptr %allowed
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %allowed)
  %words = load <16 x i64>, ptr %allowed
  %counts = call <16 x i64> @llvm.ctpop.v16i64(<16 x i64> %words)
  %count = call i64 @llvm.vector.reduce.add.v16i64(<16 x i64> %counts)
  %cores = call i64 @llvm.umax.i64(i64 %count, i64 1)
  store i64 %cores, ptr @terrazzo_pool_cores
  call void @terrazzo_pool_start()
  call i32 @pthread_atfork(ptr null, ptr null, ptr @terrazzo_pool_reset)
  ret void
}

define internal i32 @terrazzo.launch(i32 %threads, i32 %x, i32 %y, i32 %z, ptr %arguments) {
entry:
  %record = alloca {%Record, %Arguments}
  %features = call i64 @terrazzo.features()
  %needs = load i64, ptr @terrazzo.needs
  %present = and i64 %features, %needs
  %runs.here = icmp eq i64 %present, %needs
  br i1 %runs.here, label %prepare, label %other.processor
other.processor:
  ret i32 -100
prepare:
  call i32 @pthread_once(ptr @terrazzo_pool_once, ptr @begin)
  %cores = load i64, ptr @terrazzo_pool_cores
  %asked = sext i32 %threads to i64
  %is.given = icmp sgt i32 %threads, 0
  %count = select i1 %is.given, i64 %asked, i64 %cores
  %x.64 = zext i32 %x to i64
  %y.64 = zext i32 %y to i64
  %z.64 = zext i32 %z to i64
  %with.x = insertvalue %Record zeroinitializer, i64 %x.64, 0, 0
  %with.y = insertvalue %Record %with.x, i64 %y.64, 0, 1
  %with.z = insertvalue %Record %with.y, i64 %z.64, 0, 2
  %header = insertvalue %Record %with.z, i64 %count, 1
  store %Record %header, ptr %record
  %words = load %Arguments, ptr %arguments
  %words.at = getelementptr %Record, ptr %record, i64 1
  store %Arguments %words, ptr %words.at
  %prints = load i1, ptr @terrazzo.prints
  br i1 %prints, label %flush, label %run
flush:
  call i32 @fflush(ptr null)
  br label %run
run:
  %status = call i32 @terrazzo_pool_launch(ptr @terrazzo.kernel, ptr %record)
  ret i32 %status
}

define internal ptr @terrazzo.explain(i32 %status) {
  ret ptr null
}
