//! An engine that acts as though one setting of the config had another value.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Map, Value as Json, json};

use super::bug::{Bug, Bugs, Description};
use crate::judge::{Assessment, ReplayContext};
use crate::reference::{self, Graph, NodeId, Op};
use crate::replay::{Call, Recorded, Step, Value};

pub const CAUSE: &str = "config-setting";

/// Settings with one of these in their name do not bear on inference.
const IDLE: [&str; 16] = [
    "token_id",
    "drop",
    "init",
    "use_cache",
    "output_",
    "return_dict",
    "is_",
    "loss",
    "jitter",
    "noise",
    "summary_",
    "label",
    "tie_",
    "pretraining",
    "task_",
    "feed_forward_chunk",
];
/// Whole numbers with one of these in their name change no weight's shape.
const REACHES: [&str; 5] = ["window", "attention_chunk", "distance", "scal", "theta"];

struct Setting {
    /// Such as `rope_parameters.rope_theta`.
    name: String,
    right: Json,
    /// Null if it is absent.
    used: Json,
    graph: Graph,
    /// The nodes that it changes, where the graph does not show them.
    sites: Option<Vec<NodeId>>,
}

/// Every other value of a setting that changes an operation on the stretch.
pub fn all(context: &ReplayContext, assessment: &Assessment) -> Result<Bugs> {
    let (config, stretch) = (&context.model.config, &assessment.stretch.nodes);
    let is_own_code = |&id: &NodeId| {
        matches!(
            context.graph.nodes[id].op,
            Op::Module { .. } | Op::Experts { .. }
        )
    };
    let modules = stretch.iter().copied().filter(is_own_code);
    let (ids, names): (Vec<NodeId>, Vec<&str>) = modules
        .filter_map(|id| Some((id, context.graph.module(id)?.names[0].as_str())))
        .unzip();
    if config.transformers.is_some() && ids.is_empty() {
        return Ok(Vec::new());
    }
    let [stated, defaults] = config.settings()?;
    let mut found = Bugs::new();
    for (path, right, used) in others(&stated, &defaults) {
        let change = changed(&stated, &path, &used);
        let (graph, sites) = match &config.transformers {
            Some(model) => {
                let (change, pass) = (json!(change).to_string(), context.step(0).pass());
                let own = model.changed(&pass, &change, &names)?;
                let sites = ids.iter().zip(&names);
                let sites = sites.filter(|(_, name)| own.iter().any(|own| own == *name));
                let graph = Graph {
                    changed_settings: Some(change),
                    ..context.graph.clone()
                };
                (graph, Some(sites.map(|(&id, _)| id).collect()))
            }
            None => match config.with(change) {
                Some(config) => (reference::graph(&config), None),
                None => continue,
            },
        };
        let is_alike = |(a, b): (&reference::Node, &reference::Node)| {
            (&a.names, &a.inputs, a.width, a.op.weight(), &a.bias)
                == (&b.names, &b.inputs, b.width, b.op.weight(), &b.bias)
        };
        let nodes = [&graph.nodes, &context.graph.nodes];
        if nodes[0].len() == nodes[1].len() && nodes[0].iter().zip(nodes[1]).all(is_alike) {
            found.push(Arc::new(Setting {
                name: path.join("."),
                right,
                used,
                graph,
                sites,
            }));
        }
    }
    Ok(found)
}

/// The path of each setting, its value, and another that an engine might use.
fn others(
    stated: &Map<String, Json>,
    defaults: &Map<String, Json>,
) -> Vec<(Vec<String>, Json, Json)> {
    let mut found = Vec::new();
    for (name, right) in stated {
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        let default = defaults.get(name).cloned().unwrap_or_default();
        let mut used = match right {
            _ if has(&IDLE) => continue,
            Json::Object(table) => {
                let inner = others(table, &default.as_object().cloned().unwrap_or_default());
                let within =
                    |(path, right, used)| ([vec![name.clone()], path].concat(), right, used);
                found.extend(inner.into_iter().map(within));
                continue;
            }
            Json::Bool(is_on) => vec![json!(!is_on)],
            Json::Number(_) if has(&["eps"]) => vec![json!(1e-5), json!(1e-6), json!(1e-12)],
            Json::Number(_) if has(&["theta"]) => [1e4, 1e5, 5e5, 1e6].map(|x| json!(x)).into(),
            Json::Number(x) if let Some(x) = x.as_i64().filter(|_| has(&REACHES[..3])) => {
                vec![
                    json!(x.saturating_sub(1)),
                    json!(x.saturating_add(1)),
                    json!(1 << 20),
                ]
            }
            Json::Number(x) if x.is_f64() || has(&REACHES) => vec![json!(1.0), Json::Null],
            Json::String(_) if has(&["_act", "activation"]) => {
                (["silu", "gelu", "gelu_pytorch_tanh", "relu"].map(|x| json!(x))).into()
            }
            Json::String(_) if ["rope_type", "type"].contains(&&**name) => vec![json!("default")],
            _ => continue,
        };
        if !default.is_null() && !used.contains(&default) {
            used.insert(0, default);
        }
        used.retain(|used| {
            used != right && used.as_f64().is_none_or(|x| Some(x) != right.as_f64())
        });
        found.extend(
            used.into_iter()
                .map(|used| (vec![name.clone()], right.clone(), used)),
        );
    }
    found
}

/// The outermost setting of `path`, with `used` at its end.
fn changed(stated: &Map<String, Json>, path: &[String], used: &Json) -> Map<String, Json> {
    let mut outer = stated[&path[0]].clone();
    *path[1..]
        .iter()
        .fold(&mut outer, |table, name| &mut table[name]) = used.clone();
    Map::from_iter([(path[0].clone(), outer)])
}

impl Bug for Setting {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn applies(&self, step: &Step) -> bool {
        match &self.sites {
            // It may recur in a later block, in the same line of the model's code.
            Some(sites) => sites.iter().any(|&site| {
                step.graph.operation(site) == step.graph.operation(step.id)
                    && step.module().is_some()
            }),
            None => self.graph.nodes[step.id].op != step.node().op,
        }
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let graph = &self.graph;
        Step { graph, ..*step }.run(calls)
    }

    fn describe(&self, step: &Step) -> Description {
        let used = match &self.used {
            Json::Null => "were absent".to_owned(),
            used if *used == json!(1 << 20) => "were absent".to_owned(),
            used => format!("were {used}"),
        };
        Description::of_all_ranks(
            step,
            format!(
                "The engine acts as though {} {used}, and the config has {}.",
                self.name, self.right
            ),
            "See that the engine reads this setting from the model's config, and does not use a default.",
        )
    }
}
