"""Write references.json from independent implementations, so that the tests need not install them.

pip install timm sentence-transformers pysaliency "setuptools<80" "numpy<2.4"
python -m tests.retrieval.make_references
"""

import json
from pathlib import Path

import numpy as np
import pysaliency
import timm
import torch
from pysaliency import metrics, roc
from scipy.ndimage import gaussian_filter
from sentence_transformers import SentenceTransformer

from tests.support.synthetic_images import SENTENCES, make_pattern_pixels, make_saliency_scoring_case


def compute_backbone_references():
    """Summarise each output of timm's ResNet-50 and VGG-16 for the test pattern."""
    resnet = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    vgg = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
    mean = torch.tensor(resnet.pretrained_cfg["mean"])
    sd = torch.tensor(resnet.pretrained_cfg["std"])
    pixels = torch.tensor(make_pattern_pixels()) / 255
    batch = ((pixels - mean) / sd).permute(2, 0, 1)[None]
    half_size_batch = torch.nn.AvgPool2d(2)(batch)
    stage2, stage3, stage4 = resnet.forward_intermediates(batch, indices=3, intermediates_only=True)
    resnet_outputs = {"stage2": stage2, "stage3": stage3, "stage4": stage4, "logits": resnet(batch)}
    vgg_outputs = {"fine": vgg.forward_features(batch), "coarse": vgg.forward_features(half_size_batch)}
    return {
        "resnet50": {name: summarize_activations(activations) for name, activations in resnet_outputs.items()},
        "vgg16": {name: summarize_activations(activations) for name, activations in vgg_outputs.items()},
    }


def summarize_activations(activations):
    """Return the flat indices and the values of the 12 largest `activations`, and the mean of all."""
    largest = activations.flatten().topk(12)
    return {"at": largest.indices.tolist(), "values": largest.values.tolist(), "mean": activations.mean().item()}


class FixedDensityModel(pysaliency.Model):
    """A model that predicts the density `values` for every stimulus."""

    def __init__(self, values):
        super().__init__()
        self.values = values

    def _log_density(self, stimulus):
        return np.log(self.values / self.values.sum())


def compute_saliency_references():
    """Compute with pysaliency every metric but the earth mover's distance."""
    saliency, points, other_image_points, baseline = make_saliency_scoring_case()
    x, y = points.astype(int).T
    other_x, other_y = other_image_points.astype(int).T
    fixation_counts = np.zeros(saliency.shape)
    np.add.at(fixation_counts, (y, x), 1)
    observed = gaussian_filter(fixation_counts, 8, mode="constant", truncate=20)
    fixated_values = saliency[y, x]
    stimuli = pysaliency.Stimuli([np.zeros((*saliency.shape, 3))])
    fixations = pysaliency.Fixations.create_without_history(x, y, np.zeros(len(x), int))
    return {
        "auc_judd": roc.general_roc(fixated_values, saliency[fixation_counts == 0], judd=1)[0],
        "auc_borji": roc.general_roc(fixated_values, saliency.ravel())[0],
        "sauc": roc.general_roc(fixated_values, saliency[other_y, other_x])[0],
        "nss": metrics.NSS(saliency, x, y).mean(),
        "ig": FixedDensityModel(saliency).information_gain(
            stimuli, fixations, baseline_model=FixedDensityModel(baseline)
        ),
        "cc": metrics.CC(saliency, observed),
        "sim": metrics.SIM(saliency, observed),
        "kl": metrics.MIT_KLDiv(saliency, observed),
    }


def compute_sentence_references():
    """Return the first 12 components of each sentence's embedding by sentence-transformers."""
    embeddings = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(SENTENCES)
    return embeddings[:, :12].tolist()


if __name__ == "__main__":
    with torch.no_grad():
        references = {
            "trunks": compute_backbone_references(),
            "sentences": compute_sentence_references(),
            "saliency": compute_saliency_references(),
        }
    rounded_references = json.loads(json.dumps(references), parse_float=lambda text: float(f"{float(text):.7g}"))
    Path(__file__).with_name("references.json").write_text(json.dumps(rounded_references) + "\n")
