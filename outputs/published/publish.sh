#!/usr/bin/env bash
# Make the published run, and copy what quotes no corpus text to the folder given, or to this one.
# Run it in a project's root, with the files that README.md lists under data/.
set -euo pipefail
out=${1:-$(dirname "$0")}
run=outputs/wiki
common=(
  --profile wiki -p recipe fast
  --corpus 'ar=data/corpus/ar-train-*' --corpus 'en=data/corpus/en-train-*'
  -p valid_corpora '{ar: data/corpus/ar-valid.jsonl.gz, en: data/corpus/en-valid.jsonl.gz}'
  -p tasks 'data/tasks/sib200-*.tsv'
)

nawah run "${common[@]}" -p gold '{ar: data/morphology/ar-test.tsv, en: data/morphology/en-test.tsv}'

# That run is the comparison's α = 0, and its segmentation serves α = 1.
mkdir -p $run/compare/{m000,m100}
cp -a $run/{01_tokenizer,02_bins,04_pretrain} $run/compare/m000
cp -a $run/cache $run/compare/m100
nawah compare --alpha 1 "${common[@]}"

nawah report $run --no-notebooks -o "$out/report.html"
nawah report $run/compare/{m000,m100} --no-notebooks -o "$out/compare/comparison.html"
for path in $run/0*/*.{png,csv} $run/compare/comparison.{png,csv}; do
  case $path in
    */examples.csv | */merged_tokens.csv) ;;
    *) install -D -m 644 "$path" "$out/${path#"$run"/}" ;;
  esac
done
