"""Convert the SmolLM2 checkpoint to a float32 GGUF: `to_gguf.py MODEL_FOLDER OUT_FILE`.

conda-forge's llama.cpp has no converter, and runs float16 many times slower on a plain CPU.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np


def read_tensors(path):
    """Yield the name and float32 value of each bfloat16 tensor in a safetensors file."""
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        halves = np.fromfile(file, "<u2")
    for name, entry in header.items():
        if name != "__metadata__":
            start, end = (offset // 2 for offset in entry["data_offsets"])
            yield name, (halves[start:end].astype("<u4") << 16).view("<f4").reshape(entry["shape"])


def interleave_rotary_halves(weight, head_size):
    """Transformers rotates the two halves of a head against each other; llama.cpp rotates adjacent rows."""
    return weight.reshape(-1, 2, head_size // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def describe_model(writer, config, head_size):
    writer.add_rope_dimension_count(head_size)
    for add, key in (
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_bos_token_id, "bos_token_id"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_eos_token_id, "eos_token_id"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ):
        add(config[key])


def describe_tokenizer(writer, tokenizer, chat_template):
    tokens = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    types = [gguf.TokenType.NORMAL] * len(tokens)
    for added in tokenizer["added_tokens"]:
        if added["special"]:
            types[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokens[number] for number in range(len(tokens))])
    writer.add_token_types(types)
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template)


def convert(folder, out):
    def read(name):
        return json.loads((folder / name).read_bytes())

    config = read("config.json")
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(out, "llama")
    describe_model(writer, config, head_size)
    describe_tokenizer(writer, read("tokenizer.json"), read("tokenizer_config.json")["chat_template"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in read_tensors(folder / "model.safetensors"):
        if ".q_proj." in name or ".k_proj." in name:
            weight = interleave_rotary_halves(weight, head_size)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), sys.argv[2])
