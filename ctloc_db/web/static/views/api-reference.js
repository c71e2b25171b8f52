// API view: renders the server's OpenAPI document.

import { downloadFile, fetchJson } from "../api.js";
import { createHeading, createTable } from "../components/layout.js";
import { createCommandSnippet } from "../components/status.js";
import { createElement, renderInlineCode, setChildren } from "../dom.js";

export async function renderApiReferenceView(root, params, signal) {
  const { info, paths, components } = await fetchJson("openapi.json", { signal });
  const operations = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ path, method, ...operation })),
  );
  const renderTagGroup = (tag) => {
    const taggedOperations = operations.filter(({ tags }) => tags[0] === tag);
    return [
      createElement("h2", {}, tag),
      createElement(
        "div.card",
        {},
        taggedOperations.map((operation) => createOperationDetails(operation, components.schemas)),
      ),
    ];
  };
  const downloadButton = createElement(
    "button",
    { onclick: () => downloadFile("openapi.json") },
    "Download openapi.json",
  );
  const example = `curl -H "Authorization: Bearer $CTLOC_TOKEN" -F file=@slice.dcm ${new URL("api/locate", location)}`;
  const page = createElement(
    "div.reference",
    {},
    createHeading("HTTP API", `ctloc ${info.version}`, downloadButton),
    createElement("p", {}, renderInlineCode(info.description)),
    createCommandSnippet(example),
    [...new Set(operations.map(({ tags }) => tags[0]))].map(renderTagGroup),
  );
  setChildren(root, page).classList.add("long");
}

const getSchemaName = (schema) => schema.$ref.split("/").at(-1);

function formatSchemaType(schema) {
  if (schema.$ref) return getSchemaName(schema);
  if (schema.anyOf) return schema.anyOf.map(formatSchemaType).join(" | ");
  if (schema.enum) return schema.enum.join(" | ");
  if (schema.items) return `${formatSchemaType(schema.items)}[]`;
  return schema.type ?? "any";
}

/** Returns the names of all schemas that `schema` references, directly or transitively. */
function collectSchemaNames(schema, schemas, names = new Set()) {
  if (schema.$ref && !names.has(getSchemaName(schema)))
    collectSchemaNames(schemas[getSchemaName(schema)], schemas, names.add(getSchemaName(schema)));
  const childSchemas = [schema.items, ...(schema.anyOf ?? []), ...Object.values(schema.properties ?? {})];
  for (const childSchema of childSchemas.filter(Boolean)) collectSchemaNames(childSchema, schemas, names);
  return names;
}

function createOperationDetails({ method, path, description, parameters, requestBody, responses }, schemas) {
  const [, response] = Object.entries(responses).find(([status]) => status.startsWith("2"));
  const responseSchema = response.content?.["application/json"]?.schema;
  const bodySchema = requestBody?.content["application/json"]?.schema;
  const columns = [
    [
      "Parameter",
      (parameter) => [
        createElement("code", {}, parameter.name),
        parameter.required && createElement("span.hint", {}, " required"),
      ],
    ],
    ["Type", (parameter) => formatSchemaType(parameter.schema).replace(" | null", "")],
    ["Default", (parameter) => JSON.stringify(parameter.schema.default)],
    ["Meaning", (parameter) => renderInlineCode(parameter.description)],
  ];
  const createSchemaListing = (name) => {
    const { properties } = schemas[name];
    const lines = Object.entries(properties ?? {}).map(
      ([key, schema]) => `  ${key}: ${formatSchemaType(schema)}\n`,
    );
    return createElement(
      "pre",
      {},
      properties ? `${name} {\n${lines.join("")}}` : `${name} = ${formatSchemaType(schemas[name])}`,
    );
  };
  const [firstParagraph, ...otherParagraphs] = description.split("\n\n");
  const summary = createElement(
    "summary",
    {},
    createElement(`span.method.${method}`, {}, method.toUpperCase()),
    createElement("code", {}, path),
    createElement("span", {}, renderInlineCode(firstParagraph)),
  );
  return createElement(
    "details",
    {},
    summary,
    otherParagraphs.map((text) => createElement("p", {}, renderInlineCode(text))),
    parameters && createTable(columns, parameters),
    requestBody && [
      createElement("h3", {}, "Body"),
      bodySchema?.examples && createElement("pre", {}, JSON.stringify(bodySchema.examples[0])),
      bodySchema?.$ref && createSchemaListing(getSchemaName(bodySchema)),
      !bodySchema && createElement("p", {}, requestBody.description),
    ],
    createElement("h3", {}, "Reply"),
    createElement(
      "p",
      {},
      responseSchema
        ? [
            "JSON",
            formatSchemaType(responseSchema) !== "any" && [
              ": ",
              createElement("code", {}, formatSchemaType(responseSchema)),
            ],
          ]
        : response.content
          ? response.description
          : "No content.",
    ),
    responseSchema &&
      createElement(
        "div.schemas",
        {},
        [...collectSchemaNames(responseSchema, schemas)].map(createSchemaListing),
      ),
  );
}
