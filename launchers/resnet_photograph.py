"""Classifies one party's photograph with another party's pretrained ResNet-18.

The weights are timm/resnet18.a1_in1k, downloaded from Hugging Face. The photograph is china.jpg, by
Flickr user danielbuechele (CC BY 2.0), as scikit-learn ships it.

    pip install '.[demo,bench]'
    python launchers/resnet_photograph.py
"""

import torch
from huggingface_hub import hf_hub_download
from pretrained import run_and_report
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image
from torch import nn
from torch.nn import functional

MEAN = torch.tensor([0.485, 0.456, 0.406]).reshape(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).reshape(3, 1, 1)


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1 = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(after)
        self.conv2 = nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(before, after, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(after))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        inner = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512), Block(512, 512))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # ReLU commutes with the maximum, and after it has a quarter of the elements to compare.
        x = functional.max_pool2d(self.bn1(self.conv1(x)), 3, 2, 1).relu()
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def load_model() -> tuple[nn.Module, torch.Tensor]:
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval(), torch.zeros(1, 3, 224, 224)


def load_photograph() -> list[torch.Tensor]:
    pixels = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None] / 255
    square = pixels[..., : pixels.shape[-2]]  # the left part, where the pagoda stands
    return [(functional.interpolate(square, 224, mode="bilinear", antialias=True) - MEAN) / STD]


if __name__ == "__main__":
    run_and_report(load_model, load_photograph, ["china.jpg"], "class {}".format)
