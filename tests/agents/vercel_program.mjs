// A tool loop on Vercel's AI SDK, on its defaults. It refers to the model's earlier output by `item_reference`.
import { execSync } from "node:child_process";
import { openai } from "@ai-sdk/openai";
import { jsonSchema, stepCountIs, streamText, tool } from "ai";

const shell = tool({
  description: "Run a shell command.",
  inputSchema: jsonSchema({ type: "object", properties: { command: { type: "string" } } }),
  execute: async ({ command }) => execSync(command, { shell: "bash" }).toString(),
});

const messages = [];
for (const content of process.argv.slice(2)) {
  messages.push({ role: "user", content });
  const result = streamText({
    model: openai(process.env.OPENAI_DEFAULT_MODEL),
    system: "You are a careful engineer. ".repeat(200),
    messages,
    tools: { shell },
    stopWhen: stepCountIs(5),
    onError: ({ error }) => {
      console.error(error);
      process.exit(1);
    },
  });
  console.log(await result.text);
  messages.push(...(await result.response).messages);
}
