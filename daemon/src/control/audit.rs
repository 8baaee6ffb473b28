//! How the log words a request that changes something.

use numasteer_model::policy::may_hold_a_secret;
use numasteer_model::protocol::{Backends, Call, Request};
use numasteer_model::trial::Step;

/// A trial's lease is renewed every second, so only its beginning is told.
pub fn describe_call(call: &Call, was_done: bool) -> Option<String> {
    match call {
        Call::Request { cluster: None, request } => Some(describe(request, was_done)),
        Call::Request { cluster: Some(cluster), request } => {
            Some(format!("{} (cluster {cluster})", describe(request, was_done)))
        }
        Call::Trial(Step::Begin { sources: [a, b] }) => Some(format!("try {a} and {b} in turns")),
        _ => None,
    }
}

/// A value that was refused is left out: under a misspelt key it may be a secret too.
fn describe(request: &Request, was_done: bool) -> String {
    match request {
        Request::Set { key, .. } if !was_done => format!("set {key}"),
        Request::Set { key, .. } if may_hold_a_secret(key) => format!("set {key} (value withheld)"),
        Request::Set { key, value } => format!("set {key} = {value}"),
        Request::Reset { key: Some(key) } => format!("reset {key}"),
        Request::Reset { key: None } => "reset".into(),
        Request::Pin { rule } => format!("pin {} to node {}", Backends::from(rule), rule.node),
        Request::Unpin { backends: Some(backends) } => format!("unpin {backends}"),
        Request::Unpin { backends: None } => "unpin all".into(),
        Request::Engine { action } => format!("engine {action:?}").to_lowercase(),
        Request::Apply { source } => format!("apply {source}"),
        bare => format!("{bare:?}").to_lowercase(),
    }
}
