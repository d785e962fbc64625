//! Programs that are built, confined or started in unusual ways run as they do on the kernel.

mod checkers;
mod exports;
mod filters;
mod helpers;
mod inline;
mod late;
mod locked;
mod notices;
mod rig;
