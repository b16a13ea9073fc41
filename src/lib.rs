//! Tells rounding from bugs in tensor-parallel inference, and finds where a bug begins.
//!
//! This is `difftest layer-by-layer` for your own tests. Build or [load](Case::load) a [`Case`],
//! run it, and keep the [summary](Report::summary) of its [`Report`] with
//! [insta](https://docs.rs/insta):
//!
//! ```
//! use difftest::{Case, Verdict};
//!
//! let case = Case::new().model("seeded:tiny").prompts(["Name a river."]).tp(2);
//! let healthy = case.run()?;
//! assert_eq!(healthy.verdict(), Verdict::Consistent, "{healthy}");
//!
//! let faulty = case.inject("position-bias-offset").run()?;
//! insta::assert_snapshot!(faulty.summary(), @r"
//! verdict: diverged
//! run: bf16 on 2 ranks
//! first finding: encoder.block.0.layer.0.SelfAttention.o.input
//! cause: position-bias-offset
//! blamed: rank 1
//! checkpoints: 81
//! ");
//! # Ok::<(), difftest::Error>(())
//! ```
//!
//! To test your own engine, have it record a trace, and judge that:
//!
//! ```no_run
//! use difftest::{Case, Verdict};
//!
//! let report = Case::new()
//!     .trace("target/my-trace")
//!     .model("google/flan-t5-small")
//!     .require("*.SelfAttention.o")
//!     .run()?;
//! report.write("target/difftest-report")?;
//! assert_eq!(report.verdict(), Verdict::Consistent, "{report}");
//! # Ok::<(), difftest::Error>(())
//! ```

#![warn(missing_docs)]

mod api;
mod case;
mod cli;
mod collectives;
mod diagnose;
mod engine;
mod judge;
mod launch;
mod model;
mod outcome;
mod quantisation;
mod reference;
mod replay;
mod report;
mod reproducer;
mod run;
mod snapshot;
mod support;
mod trace;

pub use api::{Case, Error, Finding, Report};
pub use outcome::Verdict;
pub use support::dtype::Precision;

// The entry point of the binary, and no part of the supported API.
#[doc(hidden)]
pub use cli::main;
