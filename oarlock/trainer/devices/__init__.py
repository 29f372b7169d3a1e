"""Where the step runs: on one device, on several, or on those of several processes.

There is one program for all of them, which XLA cuts up by sample. So batch statistics, sequences
and sparse rows come out as on one device.
"""
