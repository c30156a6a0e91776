"""What an engineer would try by hand: a small pretrained model alone, on the original's tensors."""

from collections.abc import Callable, Sequence

import numpy as np
import timm
import torch
import transformers
from sklearn.linear_model import LogisticRegression

PHOTOS, TEXTS = "timm/mobilenetv3_large_100.ra_in1k", "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARY = 30522


class SmallPhotos(torch.nn.Module):
    """With its own head, for the classes of ImageNet. Its photos were normalised by `mean` and `std`."""

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.body = timm.create_model(f"hf-hub:{PHOTOS}", pretrained=True).eval()
        self.head, self.body.classifier = self.body.classifier, torch.nn.Identity()
        stats = (mean, std, self.body.pretrained_cfg["mean"], self.body.pretrained_cfg["std"])
        mean, std, own_mean, own_std = (torch.tensor(one).view(3, 1, 1) for one in stats)
        self.scale, self.shift = std / own_std, (mean - own_mean) / own_std

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(pixel_values * self.scale + self.shift))


class SmallTexts(torch.nn.Module):
    """For an original with BERT's uncased vocabulary."""

    def __init__(self) -> None:
        super().__init__()
        self.body = transformers.AutoModel.from_pretrained(TEXTS)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = self.body(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return self.head((tokens * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True))


@torch.no_grad()
def fitted(model: torch.nn.Module, encode: Callable, inputs: list, labels: np.ndarray) -> torch.nn.Module:
    """With a logistic regression on its frozen features as its head."""
    model.head = torch.nn.Identity()
    batches = (encode(inputs[start : start + 16]) for start in range(0, len(inputs), 16))
    features = [model(**{name: torch.from_numpy(x) for name, x in batch.items()}) for batch in batches]
    fit = LogisticRegression(C=0.1, max_iter=1000).fit(torch.cat(features), labels)
    weight, bias = torch.tensor(fit.coef_), torch.tensor(fit.intercept_)
    if len(weight) == 1:
        weight, bias = torch.cat([0 * weight, weight]), torch.cat([0 * bias, bias])
    model.head = torch.nn.Linear(weight.shape[1], len(weight))
    model.head.load_state_dict({"weight": weight, "bias": bias})
    return model.eval()
