#!/usr/bin/env bash
# Make the published run, and copy what quotes no corpus text to the folder given, or to this one.
#
#   publish.sh [--public] [FOLDER] [OPTION of nawah run]...
#
# Run it in a project's root. It reads data/, which --public first fetches. Stopped, it resumes.
set -euo pipefail
here=$(dirname "$0")
about="The text is a selection of Arabic and English Wikipedia. The task, sib200, is SIB-200: \
sentences in seven topics, labelled by the people whom Adelani et al. (2023) credit."
if [ "${1:-}" = --public ]; then
  shift
  [ -e data ] || python "$here/fetch.py" data
fi
out=${1:-$here}
run=outputs/wiki
teacher=${TEACHER:-sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}
common=(
  --profile wiki
  --corpus 'ar=data/corpus/ar-train-*' --corpus 'en=data/corpus/en-train-*'
  -p valid_corpora '{ar: data/corpus/ar-valid.jsonl.gz, en: data/corpus/en-valid.jsonl.gz}'
  -p exclude '["data/tasks/*-dev.tsv", "data/tasks/*-test.tsv", "data/intents/*-dev.tsv",
    "data/intents/*-test.tsv", "data/intents/dialects/*.tsv"]'
)
tasks=(-p tasks 'data/tasks/sib200-*.tsv')
gold='{}' lists=()  # The public route has no list of morphemes.
if [ -d data/morphology ]; then
  gold='{ar: data/morphology/ar-test.tsv, en: data/morphology/en-test.tsv}'
  lists=(--gold ar=data/morphology/ar-test.tsv en=data/morphology/en-test.tsv)
fi

nawah run "${common[@]}" "${tasks[@]}" -p teacher "$teacher" -p 04.max_steps 412 \
  -p task_options '{seeds: 5}' -p 05.models '[causal]' -p 05.budgets '[time]' -p gold "$gold" \
  "${@:2}"

[ -d $run/router/saved ] ||
  nawah evaluate $run/04_pretrain/model --tasks 'data/intents/*.tsv' --joint \
    --tests palestinian=data/intents/dialects/banking77-palestinian-test.tsv \
    saudi=data/intents/dialects/banking77-saudi-test.tsv \
    --methods tfidf finetune --seeds 1 --out $run/router --save $run/router/saved

# A teacher would hide what a tokenizer or a mask does, so these two train on masked tokens.
small=(-p recipe fast -p num_layers 2 --forget teacher)
nawah compare --alpha 1 "${common[@]}" "${tasks[@]}" "${small[@]}" -p max_steps 1000 \
  -p task_options '{methods: [tfidf, finetune]}' "${@:2}"
nawah tokenizers $run/compare/m{000,100}/01_tokenizer/tokenizer FacebookAI/xlm-roberta-base \
  google-bert/bert-base-multilingual-cased "${lists[@]}" -o $run/tokenizers \
  --text ar=data/corpus/ar-valid.jsonl.gz en=data/corpus/en-valid.jsonl.gz
nawah sweep 01 02 04 --vary recipe_options.mask_rate '[0.3, 0.15]' "${common[@]}" "${small[@]}" \
  -p max_steps 400 -p tasks '[]' --forget task_options "${@:2}"
sweep=$(dirname "$(ls -t $run/sweep/*/summary.csv | head -n 1)")
for path in "$sweep"/*.{png,csv,html}; do install -D -m 644 "$path" "$out/sweep/${path##*/}"; done

nawah report $run --no-notebooks --about "$about" -o "$out/report.html"
for path in $run/{0*,compare,tokenizers}/*.{png,csv} $run/compare/comparison.html \
  $run/router/downstream.{png,csv}; do
  case $path in
    *\** | */examples.csv | */merged_tokens.csv | */predictions.csv | */errors.csv | \
      */chunks.csv | */heldout.csv | */fills.csv) ;;
    *) install -D -m 644 "$path" "$out/${path#"$run"/}" ;;
  esac
done
