; The slow tests of checked mode. Addresses are compared as signed numbers.

; What `launcher.py` fills in.
%Table = type {
  [8 x i64],       ; 0 the first fault: its site, lane, program id, origin, address and exact address
  [2 x {ptr, i64}], ; 1 the sorted ranges of readable and of writable memory, and how many there are
  [0 x [2 x i64]]  ; 2 each origin's first address and its end. One that is unknown starts after its end.
}

; Whether a pointer of this origin may access the elements from %lowest to %highest.
define i32 @terrazzo.reaches(ptr %table, i64 %origin, i64 %width, i64 %writes, i64 %lowest, i64 %highest) {
entry:
  %extent = getelementptr %Table, ptr %table, i64 0, i32 2, i64 %origin
  %extent.end.at = getelementptr i64, ptr %extent, i64 1
  %extent.first = load i64, ptr %extent
  %extent.end = load i64, ptr %extent.end.at
  %known = icmp sle i64 %extent.first, %extent.end
  br i1 %known, label %compare, label %search
search:
  %ranges.at = getelementptr %Table, ptr %table, i64 0, i32 1, i64 %writes, i32 0
  %count.at = getelementptr %Table, ptr %table, i64 0, i32 1, i64 %writes, i32 1
  %ranges = load ptr, ptr %ranges.at
  %count = load i64, ptr %count.at
  br label %halve
halve:
  %at = phi ptr [%ranges, %search], [%at.next, %halve]
  %left = phi i64 [%count, %search], [%left.next, %halve]
  %half = lshr i64 %left, 1
  %middle = getelementptr [2 x i64], ptr %at, i64 %half
  %start = load i64, ptr %middle
  %before = icmp sle i64 %start, %lowest
  %at.next = select i1 %before, ptr %middle, ptr %at
  %left.next = sub i64 %left, %half
  %more = icmp ugt i64 %left.next, 1
  br i1 %more, label %halve, label %compare
compare:
  %range = phi ptr [%extent, %entry], [%at.next, %halve]
  %end.at = getelementptr i64, ptr %range, i64 1
  %first = load i64, ptr %range
  %end = load i64, ptr %end.at
  %last = sub i64 %end, %width
  %above = icmp sge i64 %lowest, %first
  %below = icmp sle i64 %highest, %last
  %inside = and i1 %above, %below
  %answer = zext i1 %inside to i32
  ret i32 %answer
}

; Whether one lane may go ahead. The first of a launch that may not is recorded.
define i32 @terrazzo.admits(ptr %table, i64 %origin, i64 %width, i64 %writes, i64 %live, i64 %address,
                            i64 %exact, i64 %site, i64 %lane, i64 %x, i64 %y, i64 %z) {
entry:
  %masked = icmp eq i64 %live, 0
  br i1 %masked, label %yes, label %test
test:
  %reaches = call i32 @terrazzo.reaches(ptr %table, i64 %origin, i64 %width, i64 %writes, i64 %address, i64 %address)
  %inside = icmp ne i32 %reaches, 0
  %unwrapped = icmp eq i64 %address, %exact
  %sound = and i1 %inside, %unwrapped
  br i1 %sound, label %yes, label %claim
claim:
  %attempt = cmpxchg ptr %table, i64 0, i64 %site monotonic monotonic
  %is.first = extractvalue {i64, i1} %attempt, 1
  br i1 %is.first, label %record, label %no
record:
  %fault.1 = insertvalue [7 x i64] poison, i64 %lane, 0
  %fault.2 = insertvalue [7 x i64] %fault.1, i64 %x, 1
  %fault.3 = insertvalue [7 x i64] %fault.2, i64 %y, 2
  %fault.4 = insertvalue [7 x i64] %fault.3, i64 %z, 3
  %fault.5 = insertvalue [7 x i64] %fault.4, i64 %origin, 4
  %fault.6 = insertvalue [7 x i64] %fault.5, i64 %address, 5
  %fault = insertvalue [7 x i64] %fault.6, i64 %exact, 6
  %fault.at = getelementptr i64, ptr %table, i64 1
  store [7 x i64] %fault, ptr %fault.at
  br label %no
no:
  ret i32 0
yes:
  ret i32 1
}
