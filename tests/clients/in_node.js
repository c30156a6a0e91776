// Run by test_export.py: what transformers.js answers for each exported folder.
import { readFileSync, writeFileSync } from "node:fs";
import { AutoModelForSequenceClassification, AutoTokenizer, env, pipeline } from "@huggingface/transformers";

env.allowRemoteModels = false;

const byLabel = (answers) => answers.map((own) => Object.fromEntries(own.map((one) => [one.label, one.score])));

const kinds = {
  classifier: async (folder, texts) => byLabel(await (await pipeline("text-classification", folder))(texts, { top_k: null })),
  photos: async (folder, paths) => byLabel(await (await pipeline("image-classification", folder))(paths)),
  async tagger(folder, texts) {
    const found = await (await pipeline("token-classification", folder))(texts, { ignore_labels: [] });
    return found.map((own) => own.map((one) => one.entity));
  },
  async embedder(folder, texts) {
    const embed = await pipeline("feature-extraction", folder);
    return (await embed(texts.map((text) => `query: ${text}`), { pooling: "mean" })).tolist();
  },
  async reranker(folder, pairs) {
    const tokenize = await AutoTokenizer.from_pretrained(folder);
    const model = await AutoModelForSequenceClassification.from_pretrained(folder);
    const options = { text_pair: pairs.map((pair) => pair[1]), padding: true, truncation: true };
    return (await model(tokenize(pairs.map((pair) => pair[0]), options))).logits.sigmoid().tolist().flat();
  },
};

const answers = {};
for (const [kind, [folder, inputs]] of Object.entries(JSON.parse(readFileSync(process.argv[2], "utf8")))) {
  answers[kind] = await kinds[kind](folder, inputs);
}
writeFileSync(process.argv[3], JSON.stringify(answers));
