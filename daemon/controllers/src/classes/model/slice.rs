//! Who need not wait for a CPU. A weight decides a share over time. But a process that wakes waits
//! out the running one's turn, up to a timer tick, unless it has the shorter slice.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Slice {
    /// It takes the CPU when it wakes.
    Short,
    #[default]
    Usual,
    /// It gives the CPU to whoever wakes.
    Long,
}
