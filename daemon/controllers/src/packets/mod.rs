//! RFS, XPS and the queues' interrupts, for as long as placement asks for them.

mod cards;
mod changes;
mod report;
mod worker;

use numasteer_linux::ledger;
use numasteer_linux::tuning::Root;
use numasteer_model::host::report::Row;
use numasteer_model::layout::Layout;
use numasteer_model::packets::SteeringRequest;
use numasteer_model::policy::ClusterPolicy;
use numasteer_model::topology::Topology;

use self::cards::Cards;
use self::changes::Changes;
pub(crate) use self::changes::hand_over;
use crate::controller::{Controller, Start};

pub const CONTROLLER: Controller = Controller {
    name: report::NAME,
    start: Start::ForTheHost(worker::start),
    // A write waits for the kernel's lock on all network devices.
    may_block: true,
    release: |state_dir, cause| Ok(ledger::release::<Changes>(state_dir, cause)?),
    series: report::series,
    facts: report::facts,
    text: report::text,
};

/// For `plan`: what would be set while data holds backends in all of the policy's pools.
pub fn planned(root: &Root, policy: &ClusterPolicy, layout: &Layout, host: &Topology) -> Vec<Row> {
    if !policy.placement.steer_packets {
        return Vec::new();
    }
    let used = host.nodes.iter().filter(|node| layout.pool_nodes().contains(node.id));
    let request = SteeringRequest {
        brings: true,
        used_nodes: used.flat_map(|node| node.cpus.iter()).collect(),
        pools: layout.engine_cpus.clone(),
    };
    let cards = Cards::in_use(root);
    Changes::plan(root, &cards, &request, &policy.host).rows(&cards)
}
