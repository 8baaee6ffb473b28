//! The host's series and facts.

use numasteer_model::facts::Fact;
use numasteer_model::history::EventKind;
use numasteer_model::series::{Series, counter, gauge};
use numasteer_model::status::{HostState, Status};

pub fn series(Status { host, .. }: &Status) -> Vec<Series> {
    use HostState::{Applied, Failed, RolledBack, Unmanaged};
    let states = [Unmanaged, Applied, Failed, RolledBack];
    vec![
        gauge("host_state", "The state of the host settings.").one_of("state", states, host.state),
        gauge("host_drifted_settings", "Settings that changed after they were applied.")
            .value((host.state == Applied).then_some(host.drift.len() as f64)),
        counter("host_corrections", "Times that drift was corrected.")
            .value(host.corrections as f64),
    ]
}

pub fn facts(Status { host, .. }: &Status) -> Vec<Fact> {
    let fact = |text| Fact::new(EventKind::Host, text);
    let drift = host.drift.iter().map(|drift| {
        let (key, current) = (&drift.key, drift.current.as_deref().unwrap_or("unknown"));
        fact(format!("something set {key} to {current}; the policy wants {}", drift.wanted))
            .until(format!("{key} no longer drifts"))
    });
    let state = match host.state {
        HostState::Unmanaged => None,
        HostState::Applied => Some("applied"),
        HostState::Failed => Some("not applied"),
        HostState::RolledBack => Some("rolled back"),
    };
    let state = state.map(|state| format!("the host settings are {state}"));
    let corrected = (host.corrections > 0)
        .then(|| format!("drifted host settings were corrected ({} so far)", host.corrections));
    drift.chain(state.into_iter().chain(corrected).map(fact)).collect()
}
