//! What the clusters together want of the network cards, which they share.

use std::collections::BTreeMap;

use super::DesiredCluster;
use crate::observation::Observation;
use crate::packets::SteeringRequest;
use crate::placement::PacketPlan;
use crate::policy::PolicyError;
use crate::{ClusterName, CpuSet};

pub(super) fn request(
    clusters: &BTreeMap<ClusterName, Result<DesiredCluster, PolicyError>>,
    observation: &Observation,
) -> Option<SteeringRequest> {
    let all = || clusters.iter().filter_map(|(name, it)| Some((name, it.as_ref().ok()?)));
    let asks_for = |wanted: PacketPlan| {
        all().any(|(name, it)| {
            it.plan.packets == wanted
                && it.setting.placement.steer_packets
                && !observation.clusters[name].is_stranger
        })
    };
    // RFS hides where packets arrive, from every cluster.
    let is_followed = all().any(|(_, it)| it.plan.packets == PacketPlan::Follow);
    let brings = asks_for(PacketPlan::Bring) && !is_followed;
    let pools =
        || all().flat_map(|(_, it)| it.plan.active.iter().filter_map(|pool| it.setting.pool(pool)));
    let nodes = observation.host.topology.nodes.iter();
    let used = nodes.filter(|node| pools().any(|pool| pool.node == node.id));
    (brings || asks_for(PacketPlan::Follow)).then(|| SteeringRequest {
        brings,
        used_nodes: used.flat_map(|node| node.cpus.iter()).collect(),
        pools: pools().flat_map(|pool| pool.cpus.iter()).collect::<CpuSet>(),
    })
}
