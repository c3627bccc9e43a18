"""Clusters: one program on several blocks, which can meet at a barrier and read each other's shared memory.

`division` turns a program into that of one of its blocks, in plain tile IR with smaller tiles. So the other
passes know nothing of clusters, and the blocks have only the few `ops` here to work together with.
"""
