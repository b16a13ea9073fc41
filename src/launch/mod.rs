//! Starting, watching and ending child processes.
//!
//! [`run`] supervises any command. A [`RankGroup`] builds on it to run this same binary as ranks,
//! each of which tells of its progress through a [`Reporter`].

mod folder;
mod forward;
mod helper;
mod launcher;
mod launcher_log;
mod output;
mod process_tree;
mod rank_group;
mod rank_wrapper;
mod reporter;
mod status;
mod supervisor;
mod system;

pub use folder::Folder;
pub use forward::export;
pub use helper::Helper;
pub use launcher::Launcher;
pub use launcher_log::{first_failed_rank, lines_of_rank};
pub use output::{Echo, last_lines};
pub use rank_group::{Failure, Outcome, RankGroup};
pub use rank_wrapper::{own_rank, wrap_rank};
pub use reporter::Reporter;
pub use status::{Status, check_file_size_limit};
pub use supervisor::{Ended, run};
pub use system::{abort_without_core, disable_core_files};
