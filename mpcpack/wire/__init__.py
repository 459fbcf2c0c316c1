"""Messages between parties.

CrypTen -> communicator -> steps -> mailbox -> for each peer: gloo, shm or tls
           (tensors)       (checks, cost, delay, faults, transcript)
"""
