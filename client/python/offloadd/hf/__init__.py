"""Hugging Face's Trainer on offloadd. A script changes only where it imports these four from."""

from ._arguments import Seq2SeqTrainingArguments, TrainingArguments
from ._trainer import Seq2SeqTrainer, Trainer

__all__ = ["Seq2SeqTrainer", "Seq2SeqTrainingArguments", "Trainer", "TrainingArguments"]
