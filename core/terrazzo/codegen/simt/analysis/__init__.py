"""What can be proven of a function's integers and pointers, or tested before a loop."""
