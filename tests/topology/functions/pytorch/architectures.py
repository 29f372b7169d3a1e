"""Small random models of many families. To add one, add a line to `ARCHITECTURES`."""

import peft
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from transformers import AutoModelForAudioClassification as Audio
from transformers import AutoModelForCausalLM as Causal
from transformers import AutoModelForImageClassification as Image
from transformers import AutoModelForSeq2SeqLM as Seq2Seq
from transformers import AutoModelForSequenceClassification as Text
from transformers import AutoModelForSpeechSeq2Seq as Speech

from tests.topology.functions.pytorch.tasks import (
    CLASSES,
    VOCABULARY,
    Classify,
    ClassifyText,
    ClassifyUnpadded,
    Embed,
    NextToken,
    Translate,
)

SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 0,
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim"], 24),
}


def small(head, model_type, **settings):
    """A builder of a model with those of the SMALL sizes that it has, and no dropout."""

    def build(**more):
        usual = transformers.AutoConfig.for_model(model_type)
        known = {*usual.to_dict(), *usual.attribute_map}
        sizes = {name: value for name, value in SMALL.items() if name in known}
        rates = {name: 0.0 for name in known if "drop" in name}
        sizes = {k: v for k, v in sizes.items() if usual.attribute_map.get(k) not in settings}
        given = sizes | rates | {"num_labels": CLASSES} | settings | more
        return head.from_config(transformers.AutoConfig.for_model(model_type, **given))

    return build


def with_lora(build, **settings):
    config = {"r": 2, "init_lora_weights": False, **settings}
    return lambda: peft.get_peft_model(build(), peft.LoraConfig(**config))


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.cell = cell(8, 8, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(32, CLASSES)

    def forward(self, ids, lengths):
        packed = pack_padded_sequence(self.embedding(ids), lengths.cpu(), True, False)
        steps, state = self.cell(packed)
        last = state[0] if isinstance(state, tuple) else state
        mean = pad_packed_sequence(steps, batch_first=True)[0].sum(1) / lengths[:, None]
        return self.head(torch.cat([last[-2], last[-1], mean], 1))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, CLASSES)
        layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(self, ids, lengths):
        is_padding = torch.arange(ids.shape[1]) >= lengths[:, None]
        return self.head(self.encoder(self.embedding(ids), src_key_padding_mask=is_padding)[:, 0])


def clip_text():
    sizes = SMALL | {"projection_dim": CLASSES, "eos_token_id": VOCABULARY - 1}
    return transformers.CLIPTextModelWithProjection(transformers.CLIPTextConfig(**sizes))


def mobilenet():
    """With all 16 blocks, three steps of torch's own float32 and float64 are far apart."""
    net = small(Image, "mobilenet_v2", depth_multiplier=0.01, finegrained_output=False)()
    del net.mobilenet_v2.layer[3:]
    return net


BERT = small(Text, "bert")
GPT2 = small(Text, "gpt2")
LLAMA = small(Causal, "llama", tie_word_embeddings=True)
RESNET = small(Image, "resnet", embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])
WAV2VEC2 = {
    "conv_dim": (8, 8),
    "conv_kernel": (10, 3),
    "conv_stride": (5, 2),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
WHISPER = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 24}
GEMMA2 = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 4,
    "query_pre_attn_scalar": 8,
    "final_logit_softcapping": 2.0,
}
# Its Python loop over the steps is unrolled, so it gets few.
RWKV = {"num_hidden_layers": 2, "attention_hidden_size": 16, "context_length": 4}
MAMBA = {"state_size": 4, "time_step_rank": 2, "intermediate_size": 32}

ARCHITECTURES = {
    "bert": (BERT, ClassifyText()),
    "roberta": (small(Text, "roberta"), ClassifyText()),
    "gpt2": (GPT2, ClassifyText()),
    "llama": (LLAMA, NextToken()),
    "qwen2-lora": (with_lora(small(Causal, "qwen2"), task_type="CAUSAL_LM"), NextToken()),
    "t5": (small(Seq2Seq, "t5", d_ff=24, d_kv=8, decoder_start_token_id=0), Translate()),
    "bart": (small(Seq2Seq, "bart"), Translate()),
    "vit": (small(Image, "vit", image_size=8, patch_size=4), Classify(3, 8, 8)),
    "resnet": (RESNET, Classify(3, 32, 32)),
    "convnext": (
        small(
            Image,
            "convnext",
            num_stages=2,
            hidden_sizes=[4, 8],
            depths=[1, 1],
            layer_scale_init_value=0.5,
        ),
        Classify(3, 16, 16),
    ),
    "whisper": (small(Speech, "whisper", **WHISPER), Translate(8, 20)),
    "wav2vec2": (small(Audio, "wav2vec2", apply_spec_augment=False, **WAV2VEC2), Classify(100)),
    "lstm": (lambda: Recurrent(nn.LSTM), ClassifyUnpadded()),
    "distilbert": (small(Text, "distilbert", hidden_dim=24), ClassifyText()),
    "deberta-v2": (
        small(
            Text,
            "deberta-v2",
            relative_attention=True,
            pos_att_type=["c2p", "p2c"],
            position_buckets=8,
            pooler_hidden_size=16,
        ),
        ClassifyText(),
    ),
    "bloom": (small(Causal, "bloom"), NextToken()),
    "opt": (small(Causal, "opt", ffn_dim=24, word_embed_proj_dim=16), NextToken()),
    "mixtral": (small(Causal, "mixtral", num_local_experts=4), NextToken()),
    "swin": (
        small(
            Image,
            "swin",
            image_size=16,
            patch_size=2,
            embed_dim=8,
            window_size=2,
            num_layers=2,
            depths=[2, 1],
            num_heads=[2, 2],
            drop_path_rate=0.0,
        ),
        Classify(3, 16, 16),
    ),
    "clip-text": (clip_text, Embed(end=[VOCABULARY - 1])),
    "torch-transformer": (Encoder, ClassifyUnpadded()),
    # These five were chosen after the operators were written.
    "gemma2": (small(Causal, "gemma2", **GEMMA2), NextToken()),
    "marian": (small(Seq2Seq, "marian", decoder_vocab_size=VOCABULARY, init_std=0.2), Translate()),
    "rwkv": (small(Causal, "rwkv", **RWKV), NextToken(longest=4)),
    "mamba": (small(Causal, "mamba", **MAMBA), NextToken()),
    "mobilenet-v2": (mobilenet, Classify(3, 32, 32)),
}

IN_CI = ["bert", "roberta", "gpt2", "qwen2-lora", "vit", "resnet", "whisper", "lstm"]
"""`make test-architectures` runs all."""
