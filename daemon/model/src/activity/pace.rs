//! How often a server is sampled.

use std::time::Duration;

use super::{Connections, Source};

const BUSY: Duration = Duration::from_millis(100);
const IDLE: Duration = Duration::from_secs(1);
/// So that a new connection has its weight within 0.3 s.
const LONGEST_WITH_CLASSES: Duration = Duration::from_millis(200);
/// A sample costs more with each slot, and the host more with each cluster. Beyond these, it is
/// taken less often in proportion.
const SLOTS_AT_FULL_PACE: u32 = 1500;
const CLUSTERS_AT_FULL_PACE: u32 = 4;

/// By SQL: the least and the most with classes, and what each client adds.
const SQL_WITH_CLASSES: (Duration, Duration) =
    (Duration::from_millis(250), Duration::from_millis(800));
const SQL_FOR_EACH_CLIENT: Duration = Duration::from_micros(250);
const SQL_BUSY: Duration = Duration::from_secs(2);
const SQL_IDLE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug)]
pub struct Pace {
    pub source: Source,
    pub connections: Connections,
    pub is_busy: bool,
    pub has_classes: bool,
    /// On this host.
    pub clusters: u32,
}

impl Pace {
    pub fn interval(self) -> Duration {
        let (shortest, longest) = SQL_WITH_CLASSES;
        match (self.source, self.has_classes, self.is_busy) {
            (Source::Segment, true, true) => self.while_busy().min(LONGEST_WITH_CLASSES),
            (Source::Segment, true, false) => LONGEST_WITH_CLASSES,
            (Source::Segment, false, true) => self.while_busy(),
            (Source::Segment, false, false) => IDLE,
            (Source::Sql, true, true) => {
                (SQL_FOR_EACH_CLIENT * self.connections.clients).clamp(shortest, longest)
            }
            (Source::Sql, true, false) => longest,
            (Source::Sql, false, true) => SQL_BUSY,
            (Source::Sql, false, false) => SQL_IDLE,
        }
    }

    fn while_busy(self) -> Duration {
        let for_slots = BUSY * self.connections.most / SLOTS_AT_FULL_PACE;
        let for_clusters = BUSY * self.clusters / CLUSTERS_AT_FULL_PACE;
        for_slots.max(for_clusters).clamp(BUSY, IDLE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_servers_and_many_are_sampled_less_often_but_classes_never_wait_long() {
        let milliseconds = |most, clusters, is_busy, has_classes| {
            let connections = Connections { most, ..Connections::default() };
            let pace =
                Pace { source: Source::Segment, connections, is_busy, has_classes, clusters };
            pace.interval().as_millis()
        };
        assert_eq!(milliseconds(100, 1, true, false), 100);
        assert_eq!(milliseconds(100, 1, false, false), 1000);
        assert_eq!(milliseconds(6000, 1, true, false), 400);
        assert_eq!(milliseconds(100, 20, true, false), 500);
        assert_eq!(milliseconds(6000, 20, true, true), 200);
        assert_eq!(milliseconds(100, 1, false, true), 200);
    }
}
