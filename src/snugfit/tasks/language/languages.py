"""The codes that tell M2M100, mBART and NLLB their source and target languages."""

import re
from collections.abc import Sequence
from typing import Any

from snugfit.errors import SettingsError, did_you_mean, listing

# Each has its ISO 639-1 code, NLLB's code and its English name.
_LANGUAGES = """
af afr_Latn afrikaans, am amh_Ethi amharic, ar arb_Arab arabic, as asm_Beng assamese, az azj_Latn azerbaijani,
ba bak_Cyrl bashkir, be bel_Cyrl belarusian, bg bul_Cyrl bulgarian, bn ben_Beng bengali, bo bod_Tibt tibetan,
bs bos_Latn bosnian, ca cat_Latn catalan, cs ces_Latn czech, cy cym_Latn welsh, da dan_Latn danish, de deu_Latn german,
el ell_Grek greek, en eng_Latn english, eo epo_Latn esperanto, es spa_Latn spanish, et est_Latn estonian,
eu eus_Latn basque, fa pes_Arab persian, fi fin_Latn finnish, fr fra_Latn french, ga gle_Latn irish,
gd gla_Latn gaelic, gl glg_Latn galician, gu guj_Gujr gujarati, ha hau_Latn hausa, he heb_Hebr hebrew,
hi hin_Deva hindi, hr hrv_Latn croatian, ht hat_Latn haitian, hu hun_Latn hungarian, hy hye_Armn armenian,
id ind_Latn indonesian, ig ibo_Latn igbo, is isl_Latn icelandic, it ita_Latn italian, ja jpn_Jpan japanese,
jv jav_Latn javanese, ka kat_Geor georgian, kk kaz_Cyrl kazakh, km khm_Khmr khmer, kn kan_Knda kannada,
ko kor_Hang korean, ky kir_Cyrl kyrgyz, lb ltz_Latn luxembourgish, lg lug_Latn ganda, ln lin_Latn lingala,
lo lao_Laoo lao, lt lit_Latn lithuanian, lv lvs_Latn latvian, mg plt_Latn malagasy, mi mri_Latn maori,
mk mkd_Cyrl macedonian, ml mal_Mlym malayalam, mn khk_Cyrl mongolian, mr mar_Deva marathi, ms zsm_Latn malay,
mt mlt_Latn maltese, my mya_Mymr burmese, nb nob_Latn bokmal, ne npi_Deva nepali, nl nld_Latn dutch,
nn nno_Latn nynorsk, no nob_Latn norwegian, oc oci_Latn occitan, or ory_Orya odia, pa pan_Guru punjabi,
pl pol_Latn polish, ps pbt_Arab pashto, pt por_Latn portuguese, ro ron_Latn romanian, ru rus_Cyrl russian,
rw kin_Latn kinyarwanda, sd snd_Arab sindhi, si sin_Sinh sinhala, sk slk_Latn slovak, sl slv_Latn slovenian,
sn sna_Latn shona, so som_Latn somali, sq als_Latn albanian, sr srp_Cyrl serbian, su sun_Latn sundanese,
sv swe_Latn swedish, sw swh_Latn swahili, ta tam_Taml tamil, te tel_Telu telugu, tg tgk_Cyrl tajik, th tha_Thai thai,
ti tir_Ethi tigrinya, tk tuk_Latn turkmen, tl tgl_Latn tagalog, tn tsn_Latn tswana, tr tur_Latn turkish,
tt tat_Cyrl tatar, ug uig_Arab uyghur, uk ukr_Cyrl ukrainian, ur urd_Arab urdu, uz uzn_Latn uzbek,
vi vie_Latn vietnamese, wo wol_Latn wolof, xh xho_Latn xhosa, yi ydd_Hebr yiddish, yo yor_Latn yoruba,
zh zho_Hans chinese, zu zul_Latn zulu
"""
_SPELLINGS = {
    spelling: (long, short)
    for short, long, name in map(str.split, _LANGUAGES.split(","))
    for spelling in (short, long[:3], name)
}
_TRADITIONAL = re.compile(r"(?<![a-z])zh_(tw|hk|hant)$")
_SIDES = ("source", "target")


def codes_of(tokenizer: Any) -> list[str]:
    """None for a model that needs none."""
    if not hasattr(tokenizer, "set_tgt_lang_special_tokens"):
        return []
    added = [token for token in tokenizer.get_added_vocab() if re.fullmatch("[a-z]{3}_[A-Z][a-z]{3}", token)]
    return list(getattr(tokenizer, "lang_code_to_id", added))


def code_in(name: str, codes: Sequence[str]) -> str | None:
    """For a name such as `de`, `de-AT`, `deu_Latn`, `German` or `text_de`."""
    words, by_case = re.findall("[a-z]+", name.lower()), {code.lower(): code for code in codes}
    spelt = _TRADITIONAL.sub("zho_hant", "_".join(words))
    if whole := [code for low, code in by_case.items() if "_" in low and f"_{low}_" in f"_{spelt}_"]:
        return whole[0]
    for word in words:
        for wanted in (*_SPELLINGS.get(word, ()), word):
            if len(found := [code for code in codes if wanted in (code, code.partition("_")[0])]) == 1:
                return found[0]
    return None


def from_columns(tokenizer: Any, columns: Sequence[Sequence[str]]) -> list[str | None]:
    """The source's code and the target's. A model that was trained on one pair has those saved."""
    codes, saved = codes_of(tokenizer), (tokenizer.src_lang, tokenizer.tgt_lang) if tokenizer.tgt_lang else (None, None)
    named = [{code_in(name, codes) for name in names} - {None} for names in columns]
    return [found.pop() if len(found) == 1 else known for found, known in zip(named, saved, strict=True)]


def settle(
    tokenizer: Any, model: str, columns: Sequence[Sequence[str]], given: Sequence[str | None]
) -> list[str | None]:
    """The two codes, from the flags or else from the names of the columns."""
    if not (codes := codes_of(tokenizer)):
        if any(given):
            raise SettingsError(f"{model} has no language codes. Leave out --source-language and --target-language.")
        return [None, None]
    found = from_columns(tokenizer, columns)
    for place, name in enumerate(given):
        found[place] = code_in(name, codes) if name else found[place]
        if name and not found[place]:
            raise SettingsError(
                f"{model} has no code for --{_SIDES[place]}-language {name!r}.{did_you_mean(name, codes)} "
                f"Its codes are {listing(codes, 8)}."
            )
    if missing := [place for place, code in enumerate(found) if not code]:
        raise SettingsError(
            f"{model} must be told its languages, and none of its language codes matches the name of "
            f"{listing([name for place in missing for name in columns[place]])}. Give "
            f"{' and '.join(f'--{_SIDES[place]}-language' for place in missing)}, with a code such as "
            f"{code_in('en', codes) or codes[0]}."
        )
    return found
