"""The cases of `speed.py`."""

from photos import folder_accuracy, imagenet_accuracy, neighbour_accuracy, with_fitted_head
from tasks import Case
from texts import entity_f1, fine_tuned, ranking_ndcg, retrieval_ndcg, sentence_accuracy, similarity_spearman

DEIT = "timm/deit_small_patch16_224.fb_in1k"
E5, PROMPTS = "intfloat/e5-small-v2", ("--query-prompt", "query: ", "--document-prompt", "passage: ")
CASES = {
    "dogs": Case(DEIT, "dogs/train", ("--only-classes",), imagenet_accuracy),
    "general": Case(DEIT, "general/train", (), imagenet_accuracy),
    "flowers": Case("facebook/dinov2-small", "flowers/train", (), neighbour_accuracy),
    "flowers-head": Case("facebook/dinov2-small", "flowers/train", (), folder_accuracy, with_fitted_head),
    "swin": Case(
        "microsoft/swin-tiny-patch4-window7-224", "dogs/train", ("--only-classes",), imagenet_accuracy
    ),
    "resnet50": Case("timm/resnet50.a1_in1k", "dogs/train", ("--only-classes",), imagenet_accuracy),
    "vit-base": Case("google/vit-base-patch16-224", "dogs/train", ("--only-classes",), imagenet_accuracy),
    "dinov2-base": Case("facebook/dinov2-base", "flowers/train", (), neighbour_accuracy),
    "sst2": Case(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2/train.csv", (), sentence_accuracy
    ),
    "rerank": Case("cross-encoder/ms-marco-MiniLM-L6-v2", "search/train.parquet", (), ranking_ndcg),
    "retrieval": Case(E5, "search/train.parquet", PROMPTS, retrieval_ndcg),
    "queries": Case(E5, "search/train.parquet", (*PROMPTS, "--keep-index"), retrieval_ndcg),
    "entities": Case("dslim/bert-base-NER", "entities/train.jsonl", (), entity_f1),
    "banking": Case("answerdotai/ModernBERT-base", "banking/train.csv", (), sentence_accuracy, fine_tuned),
    "stsb": Case(
        "sentence-transformers/all-MiniLM-L6-v2",
        "stsb/train.txt",
        ("--min-agreement", "90"),
        similarity_spearman,
    ),
}
