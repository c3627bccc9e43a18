; Launching one kernel from C. The cubin is loaded once, as a library, which serves every context.
; `export.py` adds @cubin, @symbol, @shape (a %Config with no grid or stream), @asks_for_shared, and the
; count of @parameters, for which %Addresses has room.

%Config = type {[3 x i32], [3 x i32], i32, ptr, ptr, i32} ; CUlaunchConfig

@kernel = internal global ptr null
@mutex = internal global [64 x i8] zeroinitializer, align 64

declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @cuLibraryLoadData(ptr, ptr, ptr, ptr, i32, ptr, ptr, i32)
declare i32 @cuLibraryGetKernel(ptr, ptr, ptr)
declare i32 @cuLibraryUnload(ptr)
declare i32 @cuKernelGetFunction(ptr, ptr)
declare i32 @cuFuncSetAttribute(ptr, i32, i32)
declare i32 @cuLaunchKernelEx(ptr, ptr, ptr, ptr)
declare i32 @cuGetErrorString(i32, ptr)

; Put the kernel at %result. After a failure, the next call tries again.
define internal i32 @find(ptr %result) {
entry:
  %library.at = alloca ptr
  call i32 @pthread_mutex_lock(ptr @mutex)
  %known = load ptr, ptr @kernel
  store ptr %known, ptr %result
  %is.new = icmp eq ptr %known, null
  br i1 %is.new, label %load, label %done
load:
  %loading = call i32 @cuLibraryLoadData(ptr %library.at, ptr @cubin, ptr null, ptr null, i32 0, ptr null, ptr null, i32 0)
  %is.loaded = icmp eq i32 %loading, 0
  br i1 %is.loaded, label %look.up, label %done
look.up:
  %library = load ptr, ptr %library.at
  %looking = call i32 @cuLibraryGetKernel(ptr %result, ptr %library, ptr @symbol)
  %is.found = icmp eq i32 %looking, 0
  br i1 %is.found, label %keep, label %unload
keep:
  %found = load ptr, ptr %result
  store ptr %found, ptr @kernel
  br label %done
unload:
  call i32 @cuLibraryUnload(ptr %library)
  br label %done
done:
  %status = phi i32 [0, %entry], [%loading, %load], [0, %keep], [%looking, %unload]
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret i32 %status
}

; Put the function for the calling thread's context at %result.
define internal i32 @function(ptr %result) {
entry:
  %finding = call i32 @find(ptr %result)
  %is.found = icmp eq i32 %finding, 0
  br i1 %is.found, label %get, label %done
get:
  %kernel = load ptr, ptr %result
  %getting = call i32 @cuKernelGetFunction(ptr %result, ptr %kernel)
  %is.got = icmp eq i32 %getting, 0
  %asks = load i1, ptr @asks_for_shared
  %must.ask = and i1 %is.got, %asks
  br i1 %must.ask, label %ask, label %done
ask:
  %function = load ptr, ptr %result
  %shared = load i32, ptr getelementptr (%Config, ptr @shape, i64 0, i32 2)
  %asking = call i32 @cuFuncSetAttribute(ptr %function, i32 8, i32 %shared) ; MAX_DYNAMIC_SHARED_SIZE_BYTES
  br label %done
done:
  %status = phi i32 [%finding, %entry], [%getting, %get], [%asking, %ask]
  ret i32 %status
}

define internal i32 @terrazzo.launch(ptr %stream, i32 %x, i32 %y, i32 %z, ptr %arguments) {
entry:
  %function.at = alloca ptr
  %config.at = alloca %Config
  %addresses = alloca %Addresses
  %getting = call i32 @function(ptr %function.at)
  %is.got = icmp eq i32 %getting, 0
  br i1 %is.got, label %point, label %failed
failed:
  ret i32 %getting
point:
  %k = phi i64 [0, %entry], [%k.next, %point]
  %word = getelementptr i64, ptr %arguments, i64 %k
  %address = getelementptr ptr, ptr %addresses, i64 %k
  store ptr %word, ptr %address
  %k.next = add i64 %k, 1
  %count = load i64, ptr @parameters
  %more = icmp ult i64 %k.next, %count
  br i1 %more, label %point, label %enqueue
enqueue:
  %shape = load %Config, ptr @shape
  %with.x = insertvalue %Config %shape, i32 %x, 0, 0
  %with.y = insertvalue %Config %with.x, i32 %y, 0, 1
  %with.z = insertvalue %Config %with.y, i32 %z, 0, 2
  %config = insertvalue %Config %with.z, ptr %stream, 3
  store %Config %config, ptr %config.at
  %function = load ptr, ptr %function.at
  %status = call i32 @cuLaunchKernelEx(ptr %config.at, ptr %function, ptr %addresses, ptr null)
  ret i32 %status
}

define internal ptr @terrazzo.explain(i32 %status) {
  %text.at = alloca ptr
  store ptr null, ptr %text.at
  call i32 @cuGetErrorString(i32 %status, ptr %text.at)
  %text = load ptr, ptr %text.at
  ret ptr %text
}
