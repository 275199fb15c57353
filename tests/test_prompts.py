import pytest
import torch
from diffusers.pipelines.longcat_image.pipeline_longcat_image import split_quotation
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from datamodules import DataError
from t2i_tokenizers import PromptTokenizer

PROMPTS = ["", "a cat", "写着“你好”的牌子 and 'more'", "a very long prompt " * 20]


@pytest.fixture(scope="module")
def t5():
    return AutoTokenizer.from_pretrained("google-t5/t5-small")


def bare(tokenizer, *texts):
    return [
        token for text in texts for token in tokenizer(text, add_special_tokens=False).input_ids
    ]


@pytest.mark.parametrize("side", ["right", "left"])
def test_plain_use_equals_transformers(side):
    tokenizer = AutoTokenizer.from_pretrained(
        "google-t5/t5-small", padding_side=side, truncation_side=side
    )
    expected = tokenizer(
        PROMPTS, max_length=12, padding="max_length", truncation=True, return_tensors="pt"
    )
    ids, mask = PromptTokenizer(tokenizer, max_length=12)(PROMPTS)
    assert torch.equal(ids, expected.input_ids)
    assert torch.equal(mask, expected.attention_mask)


@pytest.mark.parametrize(
    "prompt",
    [
        "a sign: \"Open now\" and '24h'",
        "牌子写着'你好'和“世界”‘!’",
        "it's 'on' sale",
        'one " only',
        "",
    ],
)
def test_longcat_spelling_prefix_and_suffix_match_diffusers(t5, prompt):
    pieces = [
        piece for text, quoted in split_quotation(prompt) for piece in (text if quoted else [text])
    ]
    body, prefix, suffix = bare(t5, *pieces), bare(t5, "Describe: "), bare(t5, " Answer")
    tokenizer = PromptTokenizer(
        t5, 64, prefix="Describe: ", suffix=" Answer", spell_quotes=True, add_special_tokens=False
    )
    (ids,), (mask,) = tokenizer([prompt])
    padding = 64 - len(body)
    assert ids.tolist() == prefix + body + [t5.pad_token_id] * padding + suffix
    assert mask.tolist() == [1] * (len(prefix) + len(body)) + [0] * padding + [1] * len(suffix)
    assert (tokenizer.prefix_length, tokenizer.suffix_length) == (len(prefix), len(suffix))


@pytest.mark.parametrize(
    "prompt", ["it's a dog's life", "l'été d'Émilie", "it’s the 90's, isn't it"]
)
def test_apostrophes_inside_words_are_no_quotes(t5, prompt):
    assert torch.equal(
        PromptTokenizer(t5, spell_quotes=True)([prompt])[0], PromptTokenizer(t5)([prompt])[0]
    )


SPELLING = PromptTokenizer("byt5", 200, spell_quotes=True, add_special_tokens=False)


@given(st.text("ab '\"‘’“”猫\n", max_size=30))
def test_spelling_never_changes_the_text(prompt):
    (ids,), (mask,) = SPELLING([prompt])
    assert bytes((ids[mask == 1] - 3).tolist()).decode() == prompt


def test_bad_settings_are_explained(tmp_path):
    with pytest.raises(DataError, match="no room"):
        PromptTokenizer("byt5", 1)
    with pytest.raises(DataError, match="Cannot load the tokenizer"):
        PromptTokenizer(tmp_path / "absent")
