//! The report as SVG charts: latency by size for each protocol, and by percentile for each size.

use std::collections::BTreeMap;
use std::error::Error;

use plotters::coord::Shift;
use plotters::coord::combinators::WithKeyPoints;
use plotters::prelude::*;

use super::figures::{Report, Row, are_peers};
use crate::Level;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn<T = ()> = Result<T, Box<dyn Error>>;
/// Each level's points, with microseconds upwards.
type Curves = BTreeMap<Level, Vec<(f64, f64)>>;

const FONT: &str = "sans-serif";
const GRID: RGBColor = RGBColor(225, 225, 225);
/// The percentile axis counts nines: 2 is 99%.
const MOST_NINES: f64 = 5.0;

/// Returns the name and the content of each file.
pub(super) fn draw(report: &Report) -> Drawn<Vec<(String, String)>> {
    let mut files = Vec::new();
    for rows in report.rows.chunk_by(|first, second| first.protocol == second.protocol) {
        let protocol = rows[0].protocol;
        let name = protocol.to_string().to_uppercase();
        let svg = page(report, rows, &format!("{name} latency by payload size"), |area| by_size(area, rows))?;
        files.push((format!("{protocol}-by-size.svg"), svg));
        for rows in rows.chunk_by(are_peers) {
            let size = rows[0].size;
            let title = format!("{name} latency by percentile, {size}-byte payload");
            let svg = page(report, rows, &title, |area| by_percentile(area, rows))?;
            files.push((format!("{protocol}-{size}-by-percentile.svg"), svg));
        }
    }
    Ok(files)
}

/// From the palette of Okabe and Ito, which colour-blind readers can tell apart.
fn colour(level: Level) -> RGBColor {
    match level {
        Level::Kernel => RGBColor(213, 94, 0),
        Level::KernelSpin => RGBColor(230, 159, 0),
        Level::Shim => RGBColor(0, 114, 178),
        Level::Sockets => RGBColor(86, 180, 233),
        Level::Direct => RGBColor(0, 158, 115),
        Level::Frames => BLACK,
    }
}

/// A title, the method and the legend, above what `body` draws.
fn page(report: &Report, rows: &[Row], title: &str, body: impl FnOnce(&Area<'_>) -> Drawn) -> Drawn<String> {
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (960, 540)).into_drawing_area();
        root.fill(&WHITE)?;
        let (head, rest) = root.split_vertically(96);
        head.draw(&Text::new(title, (24, 16), (FONT, 26)))?;
        head.draw(&Text::new(format!("Half round trip {}", report.method()), (24, 46), (FONT, 17)))?;
        let levels: std::collections::BTreeSet<Level> = rows.iter().map(|row| row.level).collect();
        for (level, x) in levels.into_iter().zip((24..).step_by(140)) {
            head.draw(&PathElement::new([(x, 82), (x + 24, 82)], colour(level).stroke_width(3)))?;
            head.draw(&Text::new(level.to_string(), (x + 30, 76), (FONT, 17)))?;
        }
        body(&rest)?;
        root.present()?;
    }
    Ok(svg)
}

fn by_size(area: &Area<'_>, rows: &[Row]) -> Drawn {
    let widest = rows.iter().map(|row| f64::from(row.size)).fold(10.0, f64::max);
    for (area, (name, quantile)) in area.split_evenly((1, 2)).iter().zip([("p50", 0.5), ("p99", 0.99)]) {
        let mut curves = Curves::new();
        for row in rows {
            curves.entry(row.level).or_default().push((row.size.into(), micros(row, quantile)));
        }
        let mut chart = frame(area).build_cartesian_2d(0.0..widest, latency_axis(&curves))?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GRID)
            .label_style((FONT, 16))
            .x_labels(8)
            .x_label_formatter(&|bytes| format!("{bytes:.0}"))
            .y_label_formatter(&tick)
            .x_desc("payload bytes")
            .y_desc(format!("{name} in µs, logarithmic"))
            .draw()?;
        for (level, points) in curves {
            chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, colour(level).filled())))?;
            chart.draw_series(LineSeries::new(points, colour(level).stroke_width(2)))?;
        }
    }
    Ok(())
}

fn by_percentile(area: &Area<'_>, rows: &[Row]) -> Drawn {
    // A curve ends where its samples run out.
    let reach = |row: &Row| (row.latencies.0.len() as f64).log10().min(MOST_NINES);
    let curve = |row: &Row| {
        let steps = (0..).map(|step| f64::from(step) / 40.0).take_while(|&nines| nines <= reach(row));
        steps.map(|nines| (nines, micros(row, 1.0 - 0.1f64.powf(nines)))).collect()
    };
    let curves: Curves = rows.iter().map(|row| (row.level, curve(row))).collect();
    let widest = rows.iter().map(reach).fold(1.0, f64::max).ceil();
    let mut chart = frame(area).build_cartesian_2d(0.0..widest, latency_axis(&curves))?;
    let percent = |nines: &f64| match nines.fract() {
        0.0 => format!("{:.*}%", (*nines as usize).saturating_sub(2), 100.0 - 100.0 * 0.1f64.powf(*nines)),
        _ => String::new(),
    };
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(GRID)
        .label_style((FONT, 16))
        .x_labels(widest as usize + 1)
        .x_label_formatter(&percent)
        .y_label_formatter(&tick)
        .x_desc("percentile")
        .y_desc("µs, logarithmic")
        .draw()?;
    for (level, points) in curves {
        chart.draw_series(LineSeries::new(points, colour(level).stroke_width(2)))?;
    }
    Ok(())
}

fn frame<'a, 'b, 'c>(area: &'a Area<'c>) -> ChartBuilder<'a, 'b, SVGBackend<'c>> {
    let mut builder = ChartBuilder::on(area);
    builder.margin(14).margin_right(40).x_label_area_size(48).y_label_area_size(76);
    builder
}

fn tick(micros: &f64) -> String {
    ((micros * 1000.0).round() / 1000.0).to_string()
}

fn micros(row: &Row, quantile: f64) -> f64 {
    row.latencies.0.value_at_quantile(quantile) as f64 / 1000.0
}

/// Logarithmic, or the blocking kernel would press the other levels into one line.
fn latency_axis(curves: &Curves) -> WithKeyPoints<LogCoord<f64>> {
    let heights = || curves.values().flatten().map(|&(_, micros)| micros);
    let range = heights().fold(f64::MAX, f64::min).max(0.001) / 1.3..heights().fold(0.001, f64::max) * 1.3;
    let ticks = (-3..10).flat_map(|power| [1.0, 2.0, 3.0, 5.0].map(|digit| digit * 10f64.powi(power)));
    let ticks = ticks.filter(|tick| range.contains(tick)).collect();
    range.log_scale().with_key_points(ticks)
}
