//! `tune`: one ranked list made of `doctor`'s findings and `forecast`'s, the search for the
//! actions that win a live comparison, and the drop-in that keeps them.

mod action;
mod drop_in;
mod host_settings;
mod keys;
mod list;
mod search;

pub use self::action::{Action, Effect, Method};
pub use self::drop_in::{DropIn, Entry, Foreign};
pub use self::host_settings::{HOST_SETTINGS, HostSetting, Offer};
pub use self::keys::Keys;
pub use self::list::{Server, Situation};
pub use self::search::{Attempt, Fate, Search, search};
