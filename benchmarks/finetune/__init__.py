"""The suite `finetune`: training steps on sequences of uneven length, mostly with LoRA."""
