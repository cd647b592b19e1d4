// Run exports with the defaults of transformers.js. Reads its calls as JSON, and prints the results.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const { pipeline, env } = createRequire(`${process.argv[2]}/`)("@huggingface/transformers");
env.allowRemoteModels = false;

const results = [];
for (const { task, folder, texts, options } of JSON.parse(readFileSync(0, "utf-8"))) {
  const model = await pipeline(task, folder);
  const outputs = await model(texts, options);
  const ids = texts.map((text) => model.tokenizer.encode(text));
  results.push({ ids, outputs: outputs.tolist?.() ?? outputs });
}
console.log(JSON.stringify(results));
