"""A launch as part of one of PyTorch's graphs.

PyTorch treats a tensor as the value of its elements, and copies, fuses and drops tensors as it likes. A
kernel is given an address, and may touch all of the storage behind it. So the operator `terrazzo::launch` is
functionalised by a rule of our own, in terms of whole storages, and ends in an ordinary eager launch.
"""
