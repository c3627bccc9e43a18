"""`--cuda-as-cpu`: the program is shown one CUDA device, while torch and terrazzo work on the CPU."""
