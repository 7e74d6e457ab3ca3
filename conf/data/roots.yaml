# BLOOM's blend of 28 corpora, as Megatron's token files.
root_dir: data/bigscience-catalogue-lm-data_bloom_bin
split: [90, 5, 5]
seq_len: 2048
batch_size: 1
add_bos: false
tokenizer:
  name: hf
  path: bigscience-catalogue-data-dev/byte-level-bpe-tokenizer-no-norm-250k-whitespace-and-eos-regex-alpha-v3-dedup-lines-articles
sources:
  ar/ar_text_document: 0.033178301
  ca/ca_text_document: 0.011279676
  code/code_text_document: 0.130708086
  en/en_text_document: 0.21911033
  es/es_text_document: 0.107035252
  eu/eu_text_document: 0.00156473
  fr/fr_text_document: 0.130973455
  id/id_text_document: 0.010954583
  indic-as/indic-as_text_document: 0.000110574
  indic-bn/indic-bn_text_document: 0.005510761
  indic-gu/indic-gu_text_document: 0.000403458
  indic-hi/indic-hi_text_document: 0.007495064
  indic-kn/indic-kn_text_document: 0.000621117
  indic-ml/indic-ml_text_document: 0.001036982
  indic-mr/indic-mr_text_document: 0.000502873
  indic-ne/indic-ne_text_document: 0.000669502
  indic-or/indic-or_text_document: 0.000360473
  indic-pa/indic-pa_text_document: 0.000510136
  indic-ta/indic-ta_text_document: 0.002120798
  indic-te/indic-te_text_document: 0.00091605
  indic-ur/indic-ur_text_document: 0.001249597
  nigercongo-all/nigercongo-all_text_document: 0.000316939
  oscar-en/oscar-en_text_document: 0.081644439
  oscar-zhs/oscar-zhs_text_document: 0.055479024
  pt/pt_text_document: 0.049707326
  vi/vi_text_document: 0.024698813
  zhs/zhs_text_document: 0.121322237
  zht/zht_text_document: 0.000519424
