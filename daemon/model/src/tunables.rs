//! Every threshold on which a decision turns. Loads are in CPUs, and shares run from 0 to 1.

use std::time::Duration;

/// Gives each threshold its meaning, its type and its value in one place.
macro_rules! tunables {
    ($(
        $(#[$about:meta])* $group:ident: $Group:ident {
            $($(#[$doc:meta])+ $name:ident: $type:ty = $value:expr,)*
        }
    )*) => {
        pub(crate) struct Tunables {
            $($(#[$about])* pub $group: $Group,)*
        }

        $(pub(crate) struct $Group {
            $($(#[$doc])+ pub $name: $type,)*
        })*

        pub(crate) const TUNABLES: Tunables = Tunables { $($group: $Group { $($name: $value,)* },)* };
    };
}

pub(crate) const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

tunables! {
    /// Which nodes each of several clusters gets.
    host: Host {
        /// The weight of the last second in a cluster's demand.
        smoothing: f64 = 0.2,
        /// A node counts as filled by this share of its CPUs, or by its part of a heavier load.
        filled: f64 = 0.7,
        /// By how many nodes a cluster's load may exceed its own: to be given so few, and to stay.
        excess: (f64, f64) = (0.2, 0.33),
        /// What it costs a node, in mean pressures, to have no room for its part of a segment.
        no_room: f64 = 2.0,
        /// How long a cluster must need more nodes. Meanwhile it borrows idle CPUs.
        widen_after: Duration = seconds(5),
        /// How long a cluster that does not run keeps its nodes and what was learnt of it.
        forget_after: Duration = seconds(3600),
    }
    /// The remote share, from recent samples.
    shares: Shares {
        /// A share is given only from this many samples.
        fewest_samples: f64 = 20.0,
        /// Counts fade at the pace that keeps about this many data samples.
        samples_kept: f64 = 400.0,
        /// The shortest and the longest time that they cover.
        memory_seconds: (f64, f64) = (2.0, 6.0),
        /// The longest while sampling rests.
        resting_memory_seconds: f64 = 20.0,
        /// A count under this is dropped.
        faded: f64 = 0.1,
    }
    /// What a forecast may say.
    forecast: Forecast {
        /// The observations that are played over before any is scored.
        opening: usize = 60,
        /// For how long, at least.
        rehearsal: Duration = seconds(45),
        /// Observations of a server at work below which nothing is concluded.
        busy: u64 = 5,
        /// The same for samples on buffers.
        samples: u64 = 200,
        /// How far the remote share must be expected to fall: twice the noise in that many samples.
        gain: f64 = 0.07,
        /// How far the share of backends away from their packets must be expected to fall.
        packets_gain: f64 = 0.15,
        /// The share of a tenant's buffers in other tenants' pages that is worth a mention.
        stranded: f64 = 0.1,
        /// The share of the time for which long queries must crowd out short ones to get a class.
        crowded: f64 = 0.25,
        /// A server mostly reads while under this share of its samples are in the WAL's buffers.
        wal: f64 = 0.005,
    }
    /// How closely to watch.
    sampling: Sampling {
        /// How long nothing may change before sampling rests.
        rest_after: Duration = seconds(15),
        /// A change in the remote share that ends the rest, besides what chance explains.
        share_drift: f64 = 0.10,
        /// Chance explains this multiple of one sample's deviation: twice that of the difference
        /// between two shares of 200 samples each.
        share_noise: f64 = 0.2,
        /// The load may differ from the baseline's by this share of it, and a tenth of a CPU besides.
        load_drift: f64 = 0.35,
        /// Data samples a second that are needed to rest, and to go on resting.
        traffic: (f64, f64) = (24.0, 3.0),
        /// Those that a rest aims at: so many in all, to see the remote share drift, and at least so
        /// many for each backend that works, to keep tenants apart.
        wanted: (f64, f64) = (10.0, 0.25),
        /// The rate is lowered when a count holds this many seconds' worth more than that.
        excess: f64 = 3.0,
        /// The least share of the full rate that a rest takes.
        least_share: f64 = 1.0 / 32.0,
        /// The weight of the last second.
        smoothing: f64 = 0.3,
        /// A server is idle once its backends have used under this many CPUs for this long.
        idle: (f64, Duration) = (0.01, seconds(5)),
    }
    /// How many nodes one server uses.
    confining: Confining {
        /// Nodes are chosen so that the load fills no more than this share of their CPUs.
        light: f64 = 0.55,
        /// The segment may fill this share of them; the rest is for backends' own memory and the page cache.
        memory: f64 = 0.8,
        /// More nodes are taken above this share of their CPUs.
        full: f64 = 0.85,
        /// And when workers wait for this share of them.
        waiting: f64 = 0.25,
        /// In CPUs. An idle server is not worth moving a page for.
        idle: f64 = 0.02,
        /// How long the nodes must be full.
        widen_after: Duration = seconds(2),
        /// How long the load must be light, at least.
        narrow_after: Duration = seconds(10),
        /// A confinement that ends within this time ends early.
        early: Duration = seconds(300),
        /// The first and the longest pause after a confinement that ended early.
        back_off: (Duration, Duration) = (seconds(30), seconds(3600)),
    }
    /// Whether tenants get nodes of their own.
    partitioning: Partitioning {
        /// Below this remote share there is little to gain, unless one node serves too much of the data.
        remote: f64 = 0.20,
        /// Too much is this deviation over the mean of what the nodes serve.
        imbalance: f64 = 0.35,
        /// Data samples a second below which nothing is concluded.
        traffic: f64 = 5.0,
        /// Samples in hand below which nothing is concluded.
        samples: f64 = 60.0,
        /// The share of the samples that tenants other than the largest must have, to start and to go on.
        smaller_tenants: (f64, f64) = (0.05, 0.01),
        /// How long tenants must look separable.
        start_after: Duration = seconds(3),
        /// How long they must not, at least.
        stop_after: Duration = seconds(60),
    }
    /// The cache lines that cross between pools, by the lab's meter.
    crossing: Crossing {
        /// For a request and its reply, when the backend is away from its packets.
        packet: f64 = 160.0,
        /// The same when RFS brings the packet to it.
        brought_packet: f64 = 40.0,
        /// For a block in another pool's memory, with its descriptor.
        block: f64 = 5.0,
        /// More if a row in it is changed: the page, the row's lock and the wake-up of its waiters.
        changed_block: f64 = 100.0,
        /// For each block, in the locks and tables that backends in other pools write.
        shared: f64 = 4.0,
        /// Assumed until the server has been asked, as for a lookup by key.
        blocks_a_packet: f64 = 4.0,
        /// A shape must leave under this share of the present one's lines.
        worth_changing: f64 = 0.8,
        /// Backends stay with their packets while that leaves under this share of chance's lines.
        worth_keeping: f64 = 0.9,
    }
    /// Holding backends where their packets arrive.
    packets: Packets {
        /// Packets a second below which they are not weighed.
        fewest: f64 = 20.0,
        /// The looks that must find packets staying away before the card is taken to hash.
        fewest_looks: f64 = 4.0,
        /// After this many telling looks, the earlier ones count half.
        looks_kept: f64 = 32.0,
        /// Packets that move twice within this time are not followed for as long.
        wandering: Duration = seconds(20),
        /// How long it must look cheaper than leaving backends alone.
        start_after: Duration = seconds(2),
        /// How long another shape must look cheaper than one that holds backends.
        change_after: Duration = seconds(10),
        /// A pool idles when this share of its CPUs does.
        idle: f64 = 0.1,
        /// One whose own backends want this multiple of its CPUs idles for a second now and then all
        /// the same. It takes more only once that has lasted this long.
        crowded: (f64, Duration) = (2.0, seconds(3)),
        /// Among full pools, a backend leaves its packets above this ratio of pressures, and returns
        /// below that one.
        uneven: (f64, f64) = (2.0, 1.5),
        /// So a full pool keeps about this multiple of its fair share.
        excess: f64 = 1.33,
        /// The share of the poolers' connections that must be away for packets to be brought.
        poolers_away: f64 = 0.2,
        /// How long packets are still brought after the last ones were seen.
        keep_bringing: Duration = seconds(60),
    }
    /// Holding backends where they are, behind a card that follows.
    staying: Staying {
        /// The multiple of the CPUs that backends with clients on other hosts must want: to start,
        /// and in each pool to go on.
        wanted: (f64, f64) = (2.0, 1.25),
        /// The same for the share that they get. The rest is for interrupts and other processes.
        used: (f64, f64) = (0.75, 0.65),
        /// How long both must have been so.
        start_after: Duration = seconds(10),
        /// How long the first must not, or the second.
        stop_after: (Duration, Duration) = (seconds(2), seconds(15)),
        /// The first and the longest pause after an end.
        back_off: (Duration, Duration) = (seconds(30), seconds(3600)),
    }
    /// Which backends are one tenant.
    grouping: Grouping {
        /// A group of backends owns a subject when it has this share of the subject's samples, and this many.
        owned: (f32, f32) = (0.85, 3.0),
        /// It is distinct when this share of its samples, and this many, are on subjects that it owns.
        distinct: (f32, f32) = (0.35, 12.0),
        /// Below this part of the heaviest user's count, a use is taken for a stray sample.
        regular: f32 = 0.2,
    }
    /// Which nodes a tenant gets.
    allocating: Allocating {
        /// A pool is hot above this pressure and this multiple of the mean.
        hot: (f64, f64) = (0.8, 1.25),
        /// A move must leave its target under this share of the pressure that it relieves.
        worth_moving: f64 = 0.85,
        /// How much imbalance, in mean pressures, is accepted to stay with one's pages.
        stay_with_pages: f64 = 0.4,
        /// A lower mean counts as this, so that a trifle on an idle node keeps nobody from their pages.
        light_pressure: f64 = 0.25,
        /// What even an idle group counts for, so that idle groups do not all share a node.
        least_demand: f64 = 0.005,
    }
    /// When tenants change nodes.
    rebalancing: Rebalancing {
        /// How long the pools must be uneven before tenants move.
        rebalance_after: Duration = seconds(8),
        /// The least time from one such move to the next.
        shortest_rest: Duration = seconds(30),
    }
    /// Which pool a backend joins.
    backends: Backends {
        /// What an idle backend counts for, so that idle ones are shared out by number.
        least_demand: f64 = 0.001,
        /// Nobody leaves a pool whose demand is under this share of its CPUs.
        busy: f64 = 0.75,
        /// A move must leave its target under this share of the pressure that it relieves.
        worth_moving: f64 = 0.85,
        /// Each move drags a heap along, so a backend stays at least this long.
        shortest_stay: Duration = seconds(5),
        /// A named client joins the pool that has this share of its connections.
        client_follows: f64 = 0.8,
    }
    /// Whether the WAL gets a node.
    writers: Writers {
        /// What is left of a sample after each later one.
        fading: f64 = 0.98,
        /// Samples in hand below which nothing is concluded.
        samples: f64 = 20.0,
        /// The share of them with which a pool gains the WAL, and keeps it.
        share: (f64, f64) = (0.9, 0.7),
    }
    /// Whether parallel workers join their leader.
    parallel: Parallel {
        /// In CPUs: what the pool's other backends may use of the CPUs that a team counts on.
        slack: f64 = 0.1,
    }
    /// When a pool borrows another node's CPUs.
    loans: Loans {
        /// Workers wait when their waiting is this many CPUs, plus this share of the pool's.
        waiting: (f64, f64) = (0.1, 0.05),
        /// A node idles when this share of its CPUs does.
        idle: f64 = 0.2,
        /// A loan ends when the borrower needs less than this share of its own CPUs.
        fits_again: f64 = 0.7,
        /// It also ends when the lender's workers want this share of theirs.
        needed_back: f64 = 0.95,
        /// How long workers must wait beside an idle node.
        widen_after: Duration = seconds(2),
        /// How long a loan must be unwanted.
        narrow_after: Duration = seconds(4),
        /// How long a loan is kept, at first and at most, that had to be taken again soon after its end.
        keep: (Duration, Duration) = (seconds(10), seconds(3600)),
    }
    /// Where a relation's pages go.
    homes: Homes {
        /// Against the busiest node's use of a subject: what gains a node a part of it.
        join: f64 = 0.6,
        /// And what keeps one.
        stay: f64 = 0.3,
        /// The share of a database's samples with which one set of pools gains it whole, and keeps it.
        whole_database: (f64, f64) = (0.9, 0.75),
        /// Samples needed about a subject with one user, and for each user of one with several.
        samples: (f64, f64) = (6.0, 25.0),
        /// How long a relation that nobody uses keeps its home.
        forget_after: Duration = seconds(6 * 3600),
    }
    /// Which relations move, and in what order.
    benefit: Benefit {
        /// Recent samples from which a relation counts as read.
        read: f64 = 3.0,
        /// A database moves whole once this many of its samples, and this share, are on other relations.
        missed: (f64, f64) = (12.0, 0.05),
        /// A relation goes first at this multiple of the mean samples for each byte.
        hot: f64 = 2.0,
    }
    /// Whether pages with no home are evened out.
    spreading: Spreading {
        /// How far the remote share must be expected to fall.
        closer: f64 = 0.15,
        /// How far it may rise to relieve a node.
        further: f64 = 0.10,
        /// An imbalance at which, of two nodes, one serves three quarters.
        lopsided: f64 = 0.5,
        /// A node's memory is no bottleneck for a load under this share of one pool's CPUs.
        heavy: f64 = 0.55,
        /// Samples in hand below which nothing is concluded.
        samples: f64 = 100.0,
        /// What is left of a sample after a second.
        fading: f64 = 0.9,
        /// How long spreading must look worth it.
        spread_after: Duration = seconds(10),
    }
    /// When a change is undone.
    guard: Guard {
        /// Readings in one window. Two windows in a row must both be worse.
        window: usize = 10,
        /// A trial ends after this long, or this multiple of the time that the whole segment takes to
        /// move, even if eviction keeps pages moving.
        longest_trial: (Duration, u32) = (seconds(120), 4),
        /// Throughput is worse under this share of what it was: with more CPU wait, and without.
        worse: (f64, f64) = (0.85, 0.55),
        /// The share of the usual pace below which moving is not slowed.
        slowest: f64 = 0.125,
        /// The first and the longest pause after a trial that was undone.
        back_off: (Duration, Duration) = (seconds(60), seconds(3600)),
    }
    /// How briskly the segment is gone over.
    passes: Passes {
        /// The share of one CPU that a pass may take for a new plan.
        brisk: f64 = 0.6,
        /// The same, to follow eviction.
        following: f64 = 0.25,
        /// For a few relations' new homes.
        refining: f64 = 0.02,
        /// To check.
        checking: f64 = 0.004,
        /// The shortest and the longest time between passes that find nothing.
        rest: (Duration, Duration) = (seconds(2), seconds(600)),
        /// The longest while samples show more remote accesses than the plan should leave.
        rest_while_astray: Duration = seconds(20),
        /// A pass has found little under this share of the segment, or of what the budget could have
        /// moved meanwhile. A pass over a terabyte is long enough for eviction alone to exceed the first.
        little: (f64, f64) = (0.002, 0.01),
    }
    /// More weight for a process that heavier ones wait for.
    lifting: Lifting {
        /// For how long at first, and at most.
        lasts: (Duration, Duration) = (seconds(30), seconds(960)),
        /// How many of those that wait for a lightweight lock are followed to the next look.
        waiters: usize = 16,
        /// One that lasts this long gets the long slice. If it has only read, it is a report's, and no
        /// reason to share a lift.
        long_transaction: Duration = Duration::from_millis(100),
        /// A session with any transaction that long keeps the slice for it this much longer, which
        /// covers the start of its next.
        long_slice_for: Duration = seconds(1),
    }
    /// When long queries crowd out short ones.
    crowding: Crowding {
        /// A session is a long one if long queries run in it for this share of the time.
        long: f64 = 0.25,
        /// The share of the CPUs that such sessions must want.
        cpus: f64 = 0.75,
    }
    /// The number of transactions that a pooler lets run at once.
    admission: Admission {
        /// What twice as many must add to throughput.
        gain: f64 = 0.2,
        /// What half as many may take from it.
        loss: f64 = 0.07,
        /// With less of the CPUs idle, more cannot help.
        idle: f64 = 0.2,
        /// The factor in throughput that shows another load.
        change: f64 = 1.5,
        /// The pause after a vain trial: at first, and at most.
        rest: (Duration, Duration) = (seconds(20), seconds(300)),
    }
    /// The size of calls that move pages.
    pacing: Pacing {
        /// No call starts later in a batch.
        last_call: Duration = Duration::from_millis(50),
        /// Calls are sized to take the first of these. Where even a tiny one is slow, as on a host whose CPUs
        /// are all busy, they may take up to the second, or that fixed cost would be all there is.
        call: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(100)),
        /// A budget that nobody has stated moves the segments in this time.
        whole_segment_in: Duration = Duration::from_secs(600),
    }
}
