// A producer with only a Redis client: `npm install && node producer.js`.
import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { createClient } from "redis";

const redis = await createClient({ url: process.env.BUCKETLINE_REDIS_URL }).connect();

async function run(task, kwargs, seconds = 120) {
  const id = randomUUID();
  const message = {
    headers: { task, id },
    "content-type": "application/json",
    properties: { body_encoding: "base64" },
    body: Buffer.from(JSON.stringify([[], kwargs, {}])).toString("base64"),
  };
  await redis.lPush("bucketline", JSON.stringify(message));
  for (const deadline = Date.now() + seconds * 1000; Date.now() < deadline; await sleep(10)) {
    const state = JSON.parse(await redis.get(`celery-task-meta-${id}`));
    if (state?.status === "SUCCESS") return state.result;
    if (state) throw new Error(`${state.result.exc_type}: ${state.result.exc_message}`);
  }
  throw new Error(`no result for ${id}`);
}

const documents = ["We are closed on Sundays.", "A refund takes five working days."];
const ranking = await run("tasks.rerank", { query: "How long does a refund take?", documents });
console.log(documents[ranking.results[0].index]);
await redis.close();
