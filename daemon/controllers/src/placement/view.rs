//! What placement knows of a server's segment, for the controller that puts it on huge pages.

use std::time::Duration;

use numasteer_linux::steering::maps::Segment;
use numasteer_model::huge_pages::Placement;
use numasteer_model::observation::Cluster;
use numasteer_model::placement::GuardReading;
use numasteer_model::placement::decide::DesiredCluster;
use numasteer_model::policy::Strategy;
use numasteer_postgres::buffers::BufferMap;

use super::observe::touches::SegmentMap;
use super::server::Server;

/// In CPUs: a backend that runs more counts as busy.
const BUSY: f64 = 0.002;

pub struct SegmentView {
    /// Tells one round's view from the next.
    pub at: Duration,
    pub segment: Segment,
    pub buffers: Option<BufferMap>,
    /// The server's `huge_pages`, or why it is not known.
    pub huge_pages: Result<String, String>,
    pub placement: Placement,
    pub reading: GuardReading,
}

impl SegmentView {
    pub(super) fn of(
        server: &Server,
        strategy: Strategy,
        desired: &DesiredCluster,
        seen: &Cluster,
        at: Duration,
    ) -> Option<Self> {
        let (observer, mover) = (&server.observer, server.mover()?);
        let is_awaited = matches!(observer.map, SegmentMap::Awaited);
        let unknown = || observer.sql.failure().unwrap_or("the server has yet to answer").into();
        let loads = || seen.backends.iter().map(|backend| backend.load);
        let mut load = loads().sum::<numasteer_model::placement::Load>();
        load.running += seen.transient_load;
        Some(Self {
            at,
            segment: mover.segment().clone(),
            buffers: observer.map.buffers().cloned(),
            huge_pages: observer.sql.huge_pages.clone().filter(|_| !is_awaited).ok_or_else(unknown),
            placement: Placement {
                plan: desired.plan.pages.clone(),
                may_partition: strategy == Strategy::Adaptive,
                is_settled: mover.moves.sweep.is_settled(),
                is_steady: desired.is_steady,
                evicts: seen.reads_files,
            },
            reading: GuardReading {
                tps: seen.tps,
                load,
                busy_backends: loads().filter(|load| load.running > BUSY).count() as f64,
            },
        })
    }
}
