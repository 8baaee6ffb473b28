//! What `status` says of a standby.

use numasteer_model::status::ClusterStatus;
use numasteer_model::text::printable;

use super::wording::labelled;

/// Nothing unless the cluster is a standby.
pub fn lines(cluster: &ClusterStatus) -> String {
    let Some(standby) = &cluster.standby else { return String::new() };
    let lag = match (standby.lag_seconds, standby.lag_bytes) {
        (Some(seconds), Some(bytes)) => format!("{seconds:.0} s and {} behind", bytes.human()),
        _ => "lag unavailable".into(),
    };
    let readers = match &standby.reason {
        None => "takes readers; reads may be stale".into(),
        Some(why) => format!("takes no readers: {why}"),
    };
    let reads = standby.reads.iter().map(|reads| format!("{}\n", printable(reads)));
    let unlogged = match standby.unlogged.join(", ") {
        names if names.is_empty() => String::new(),
        names => labelled("Unlogged", &format!("cannot be read on the standby: {names}")),
    };
    labelled("Standby", &format!("{} of {}: {lag}; {readers}", cluster.name, standby.of))
        + &reads.map(|line| format!("{:11}{line}", "Reads")).collect::<String>()
        + &unlogged
}
