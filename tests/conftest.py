import torch

# Ranks are the parallelism here; more threads in each would only contend.
torch.set_num_threads(1)
