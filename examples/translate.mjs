// Greedy decoding of a standard-layout encoder-decoder bundle, with only ONNX Runtime for Node.js.
//
//   npm install onnxruntime-node
//   node translate.mjs models/t5-small-onnx-standard '[13959, 1566, 12, 2968, 10, 8774, 5, 1]'
//
// It takes and prints token ids. Any tokenizer library can read the bundle's tokenizer.json.
import { readFileSync } from "node:fs";
import ort from "onnxruntime-node";

const [bundle, json] = process.argv.slice(2);
const config = JSON.parse(readFileSync(`${bundle}/generation_config.json`, "utf8"));
const [encoder, init, withPast] = await Promise.all(
  ["encoder_model", "decoder_model", "decoder_with_past_model"].map((name) =>
    ort.InferenceSession.create(`${bundle}/${name}.onnx`),
  ),
);
const row = (ids) => new ort.Tensor("int64", BigInt64Array.from(ids, BigInt), [1, ids.length]);

const source = JSON.parse(json);
const mask = row(source.map(() => 1));
const encoded = await encoder.run({ input_ids: row(source), attention_mask: mask });
let outputs = await init.run({
  input_ids: row([config.decoder_start_token_id]),
  encoder_hidden_states: encoded.last_hidden_state,
  encoder_attention_mask: mask,
});

const cache = {};
const tokens = [];
while (tokens.length < 256) {
  const logits = outputs.logits.data;
  tokens.push(logits.reduce((best, value, id) => (value > logits[best] ? id : best), 0));
  if (tokens.at(-1) === config.eos_token_id) break;
  for (const name of Object.keys(outputs).filter((name) => name.startsWith("present."))) {
    cache[name.replace("present.", "past_key_values.")] = outputs[name];
  }
  outputs = await withPast.run({ input_ids: row(tokens.slice(-1)), encoder_attention_mask: mask, ...cache });
}
console.log(JSON.stringify(tokens));
