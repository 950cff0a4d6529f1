"""A PyTorch data loader that draws each frame's prompt in its own processes, with no Redis.

python examples/loader.py models/toy/bank.json
"""

import sys

from torch.utils.data import DataLoader, Dataset

from bucketline import PromptSampler

# A data set's index: the task, its instruction, the episode and the frame.
FRAMES = [("fold_towel", "Fold the towel.", f"ep-{n // 4}", n % 4) for n in range(8)]


class Frames(Dataset):
    def __init__(self, sampler):
        self.sampler = sampler
        self.epoch = 0

    def __len__(self):
        return len(FRAMES)

    def __getitem__(self, index):
        return self.sampler.sample(*FRAMES[index], epoch=self.epoch)


if __name__ == "__main__":
    frames = Frames(PromptSampler(sys.argv[1], seed=7))
    # Each epoch's processes get a new copy of `frames`. Persistent ones would keep the first epoch.
    loader = DataLoader(frames, batch_size=4, num_workers=1, multiprocessing_context="spawn")
    for frames.epoch in range(2):
        for batch in loader:
            print(*batch["prompt"], sep="\n")
