// Reads custom resources as a JSON list on standard input, and prints a list of the faults in each.
// The validators are generated from the operators' own CRDs. They ignore a misspelt field, so this
// also reports every field that they never looked at.
const fs = require("fs");

const PACKAGES = { "keda.sh": "keda", "monitoring.coreos.com": "prometheus-operator", "gateway.networking.k8s.io": "gateway-api" };

function watched(value, path, unread) {
  if (value === null || typeof value !== "object") return value;
  const copy = Array.isArray(value) ? [] : {};
  for (const [key, item] of Object.entries(value)) {
    unread.add(`${path}/${key}`);
    copy[key] = watched(item, `${path}/${key}`, unread);
  }
  return new Proxy(copy, { get: (target, key) => (unread.delete(`${path}/${String(key)}`), target[key]) });
}

async function faults(resource) {
  const [group, version] = resource.apiVersion.split("/");
  const folder = `${process.env.NODE_PATH}/@kubernetes-models/${PACKAGES[group]}/_schemas`;
  const ending = `${version.replace("v", "V")}${resource.kind}.js`;
  const loaded = await import(`${folder}/${fs.readdirSync(folder).find((file) => file.endsWith(ending))}`);
  const { validate } = loaded.default ?? loaded; // One of the packages is CommonJS.
  const unread = new Set();
  const errors = validate(watched(resource, "", unread)) ? [] : validate.errors;
  return [...errors.map((error) => error.instancePath), ...unread];
}

Promise.all(JSON.parse(fs.readFileSync(0, "utf8")).map(faults)).then((all) => console.log(JSON.stringify(all)));
