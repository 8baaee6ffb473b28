//! How the log words a request that changes something.

use numasteer_model::placement::Backends;
use numasteer_model::policy::may_hold_a_secret;
use numasteer_model::protocol::{Envelope, Request};
use numasteer_model::trial::Step;

/// A value that was refused is left out: under a misspelt key it may be a secret too.
pub fn describe(Envelope { request, cluster }: &Envelope, was_done: bool) -> Option<String> {
    let command = match request {
        Request::Trial(Step::Begin { sources: [a, b], .. }) => format!("try {a} and {b} in turns"),
        // A trial's lease is renewed every second.
        Request::Trial(_) => return None,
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
    };
    Some(command + &cluster.as_ref().map(|name| format!(" (cluster {name})")).unwrap_or_default())
}
