//! What the threads for classes and neighbours are told in each turn.

use numasteer_model::policy::Policies;
use numasteer_model::topology::Topology;
use numasteer_postgres::discover::Phase;

use crate::clusters::Clusters;
use crate::clusters::cluster::Cluster;
use crate::execute::watchdog::Watchdog;
use crate::weights::{Task, Wishes};

pub fn task(
    cluster: &Cluster,
    clusters: &Clusters,
    policies: &Policies,
    watchdog: &mut Watchdog,
) -> Task {
    let (classes, role) =
        (cluster.policy.get().classes.clone(), cluster.policy.get().engine.sql_user.clone());
    let server =
        cluster.engine.get().server.filter(|it| it.phase != Phase::Starting && !classes.is_empty());
    let is_paused = clusters.pause.get().holds_for(&cluster.name);
    let withheld = server.as_ref().and_then(|_| withheld(clusters, policies, is_paused, watchdog));
    let server =
        server.map(|server| (server.process, server.endpoint().with_role(role.as_deref())));
    Task { classes, server, withheld }
}

pub fn wishes(
    clusters: &Clusters,
    policies: &Policies,
    topology: &Topology,
    watchdog: &mut Watchdog,
) -> Wishes {
    if policies.neighbours.is_empty() {
        return Wishes::default();
    }
    let withheld = match clusters.restraint.get().has_no_host {
        true => Some("the daemon runs with --no-host".into()),
        false => withheld(clusters, policies, clusters.pause.get().paused, watchdog),
    };
    let engines = clusters.all().into_iter();
    let servers = engines.filter_map(|it| Some(it.cluster.engine.get().server?.pid)).collect();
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
    policies: &Policies,
    is_paused: bool,
    watchdog: &mut Watchdog,
) -> Option<String> {
    match () {
        () if policies.withholds_weights => Some("the policy has `weights: off`".into()),
        () if is_paused => Some("paused".into()),
        () if clusters.restraint.get().is_rolled_back => {
            Some("rolled back until `numasteerctl reload` or `apply`".into())
        }
        () => watchdog.start(&clusters.state_dir).err().map(|why| format!("{why:#}")),
    }
}
