"""Score the shipped saliency models on the 100 OSIE images that were used neither to train nor to select them."""

from affectloop.console.workflows import saliency_evaluation
from affectloop.core.config.settings import SALIENCY_MODELS, RetrievalSettings
from affectloop.retrieval.saliency.fixation_dataset import split_dataset
from affectloop.retrieval.saliency.metrics import SALIENCY_METRICS
from benchmarks.harness import print_row, print_targets
from tests.support.paths import DATA_DIRECTORY


def format_metric(scores, metric):
    """Format the mean of `metric`, with its standard error if it has a target."""
    mean_text = f"{scores.mean[metric]:.3f}"
    if metric in ("nss", "cc"):
        return f"{mean_text} ±{scores.se[metric]:.3f}"
    return mean_text


def main():
    osie_directory = DATA_DIRECTORY / "osie"
    fixation_dataset, _ = saliency_evaluation.read_fixation_dataset(
        osie_directory / "images", [osie_directory / "fixations.csv"], objects_path=None, px_per_degree=None
    )
    print("| Model | AUC-Judd | AUC-Borji | sAUC | NSS | IG | CC | SIM | EMD | KL |")
    print("|---|---|---|---|---|---|---|---|---|---|")
    test_images = split_dataset(fixation_dataset).test
    scores_by_model = saliency_evaluation.score_models(test_images, SALIENCY_MODELS, RetrievalSettings()).models
    for model_name, scores in scores_by_model.items():
        print_row(model_name, *(format_metric(scores, metric) for metric in SALIENCY_METRICS))
    nss = scores_by_model["casnet-resnet"].mean["nss"]
    cc = scores_by_model["casnet-resnet"].mean["cc"]
    casnet_nss = scores_by_model["casnet"].mean["nss"]
    print_targets(
        ("Saliency: NSS 3.3 and CC 0.80", f"{nss:.2f} and {cc:.3f}", nss >= 3.3 and cc >= 0.8),
        ("Saliency: the aim of NSS 3.6", f"{nss:.2f}", nss >= 3.6),
        ("Saliency: the aim of CC 0.85", f"{cc:.3f}", cc >= 0.85),
        ("NSS 2.6 for the VGG-16 CASNet", f"{casnet_nss:.2f}", casnet_nss >= 2.6),
    )


if __name__ == "__main__":
    main()
