; A `NativeEntry` for any GPU whose library is in the manner of CUDA's. `gpu.py` describes %Kernel.

%Kernel = type {ptr, ptr, ptr, i64, ptr, i32, i32, [3 x i64], i64, ptr, i32, i32, ptr, ptr}
%Config = type {[3 x i32], [3 x i32], i32, ptr, ptr, i32}
; The grid, the stream, a word that is not used, and the arguments.
%Record = type {[3 x i64], ptr, i64, [0 x i64]}

; Whether the thread, whose place is %before, must change it to launch the kernel.
define internal i1 @is.elsewhere(ptr %context, i64 %before) {
entry:
  %device.at = alloca i32
  %partition.at = alloca ptr
  store i32 -1, ptr %device.at
  store ptr null, ptr %partition.at
  %kernel = load %Kernel, ptr %context
  %place = extractvalue %Kernel %kernel, 3
  %get.partition = extractvalue %Kernel %kernel, 13
  %differs = icmp ne i64 %before, %place
  %has.partitions = icmp ne ptr %get.partition, null
  %may.stay = and i1 %differs, %has.partitions
  br i1 %may.stay, label %ask.device, label %done
ask.device:
  %get.device = extractvalue %Kernel %kernel, 12
  call i32 %get.device(ptr %device.at)
  %current = load i32, ptr %device.at
  %device = extractvalue %Kernel %kernel, 11
  %is.same = icmp eq i32 %current, %device
  br i1 %is.same, label %ask.partition, label %done
ask.partition:
  call i32 %get.partition(ptr null, ptr %partition.at)
  %partition = load ptr, ptr %partition.at
  %is.outside = icmp eq ptr %partition, null
  ret i1 %is.outside
done:
  ret i1 %differs
}

define i32 @terrazzo_gpu_launch(ptr %context, ptr %record) {
entry:
  %before.at = alloca i64
  %null = alloca i64
  %config = alloca %Config
  store i64 0, ptr %before.at ; HIP fills only half of it
  store i64 0, ptr %null
  %kernel = load %Kernel, ptr %context
  %launch = extractvalue %Kernel %kernel, 0
  %get.place = extractvalue %Kernel %kernel, 1
  %set.place = extractvalue %Kernel %kernel, 2
  %place = extractvalue %Kernel %kernel, 3
  %function = extractvalue %Kernel %kernel, 4
  %threads = extractvalue %Kernel %kernel, 5
  %shared = extractvalue %Kernel %kernel, 6
  %count = extractvalue %Kernel %kernel, 8
  %attributes = extractvalue %Kernel %kernel, 9
  %attribute.count = extractvalue %Kernel %kernel, 10

  %limits.at = getelementptr %Kernel, ptr %context, i64 0, i32 7
  %limits = load <3 x i64>, ptr %limits.at, align 8
  %wide = load <3 x i64>, ptr %record, align 8
  %over = icmp ugt <3 x i64> %wide, %limits
  %over.bits = bitcast <3 x i1> %over to i3
  %fits = icmp eq i3 %over.bits, 0
  br i1 %fits, label %prepare, label %too.large
too.large:
  ret i32 -1

prepare:
  %total = add i64 %count, 2 ; the two scratch pointers are null
  %parameters = alloca ptr, i64 %total
  br label %point
point:
  %index = phi i64 [0, %prepare], [%next, %point]
  %argument = getelementptr %Record, ptr %record, i64 0, i32 3, i64 %index
  %is.given = icmp ult i64 %index, %count
  %address = select i1 %is.given, ptr %argument, ptr %null
  %slot = getelementptr ptr, ptr %parameters, i64 %index
  store ptr %address, ptr %slot
  %next = add i64 %index, 1
  %goes.on = icmp ult i64 %next, %total
  br i1 %goes.on, label %point, label %locate

locate:
  call i32 %get.place(ptr %before.at)
  %before = load i64, ptr %before.at
  %is.elsewhere = call i1 @is.elsewhere(ptr %context, i64 %before)
  br i1 %is.elsewhere, label %enter, label %choose
enter:
  %entering = call i32 %set.place(i64 %place)
  %has.entered = icmp eq i32 %entering, 0
  br i1 %has.entered, label %choose, label %refused
refused:
  ret i32 %entering

choose:
  %grid = trunc <3 x i64> %wide to <3 x i32>
  %x = extractelement <3 x i32> %grid, i32 0
  %y = extractelement <3 x i32> %grid, i32 1
  %z = extractelement <3 x i32> %grid, i32 2
  %stream.at = getelementptr %Record, ptr %record, i64 0, i32 1
  %stream = load ptr, ptr %stream.at
  %is.plain = icmp eq i32 %attribute.count, 0
  br i1 %is.plain, label %plain, label %configured
plain:
  %plain.status = call i32 %launch(ptr %function, i32 %x, i32 %y, i32 %z, i32 %threads, i32 1, i32 1,
                                   i32 %shared, ptr %stream, ptr %parameters, ptr null)
  br label %launched
configured:
  %c0 = insertvalue %Config {[3 x i32] poison, [3 x i32] [i32 1, i32 1, i32 1], i32 0, ptr null, ptr null, i32 0}, i32 %x, 0, 0
  %c1 = insertvalue %Config %c0, i32 %y, 0, 1
  %c2 = insertvalue %Config %c1, i32 %z, 0, 2
  %c3 = insertvalue %Config %c2, i32 %threads, 1, 0
  %c4 = insertvalue %Config %c3, i32 %shared, 2
  %c5 = insertvalue %Config %c4, ptr %stream, 3
  %c6 = insertvalue %Config %c5, ptr %attributes, 4
  %c7 = insertvalue %Config %c6, i32 %attribute.count, 5
  store %Config %c7, ptr %config
  %configured.status = call i32 %launch(ptr %config, ptr %function, ptr %parameters, ptr null)
  br label %launched

launched:
  %status = phi i32 [%plain.status, %plain], [%configured.status, %configured]
  br i1 %is.elsewhere, label %leave, label %done
leave:
  call i32 %set.place(i64 %before)
  br label %done
done:
  ret i32 %status
}
