//! What the threads for classes and neighbours are told in each turn.

use numasteer_model::policy::Policy;
use numasteer_model::topology::Topology;
use numasteer_model::{ClusterName, Pid};
use numasteer_postgres::discover::Phase;

use crate::classes::Task;
use crate::clusters::Clusters;
use crate::clusters::cluster::Cluster;
use crate::neighbours::worker::Wishes;
use crate::runtime::watchdog::Watchdog;

pub fn task(
    cluster: &Cluster,
    is_stranger: bool,
    clusters: &Clusters,
    policies: &Policy,
    watchdog: &mut Watchdog,
) -> Task {
    let (classes, role) =
        (cluster.policy.get().classes.clone(), cluster.policy.get().engine.sql_user.clone());
    let server =
        cluster.engine.get().server.filter(|it| it.phase != Phase::Starting && !classes.is_empty());
    let withheld =
        server.as_ref().and_then(|_| withheld(clusters, policies, Some(&cluster.name), watchdog));
    let server =
        server.map(|server| (server.process, server.endpoint().with_role(role.as_deref())));
    Task { classes, server, withheld, is_stranger }
}

/// No unit that holds one of the `servers` is limited.
pub fn wishes(
    servers: Vec<Pid>,
    clusters: &Clusters,
    policies: &Policy,
    topology: &Topology,
    watchdog: &mut Watchdog,
) -> Wishes {
    if policies.neighbours.is_empty() {
        return Wishes::default();
    }
    let withheld = match clusters.restraint.get().has_no_host {
        true => Some("the daemon runs with --no-host".into()),
        false => withheld(clusters, policies, None, watchdog),
    };
    match policies.neighbours_on(topology) {
        Ok(neighbours) => Wishes { neighbours, servers, withheld },
        Err(why) => {
            let neighbours = policies.neighbours.iter().map(|it| (it.clone(), None)).collect();
            Wishes { neighbours, servers, withheld: Some(why.message) }
        }
    }
}

/// Why no weight may be changed now.
fn withheld(
    clusters: &Clusters,
    policies: &Policy,
    cluster: Option<&ClusterName>,
    watchdog: &mut Watchdog,
) -> Option<String> {
    if !policies.weights.is_on() {
        return Some("the policy has `weights: off`".into());
    }
    let suspended = clusters.why_suspended(cluster).map(String::from);
    suspended.or_else(|| watchdog.start(&clusters.state_dir).err().map(|why| format!("{why:#}")))
}
