package bench

import (
	"bytes"
	"image/color"
	"math"
	"math/bits"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

// maxPlotted bounds the tables in one picture.
const maxPlotted = 64

// These stay apart for colour-blind readers.
var colours = []color.RGBA{{0, 114, 178, 255}, {213, 94, 0, 255}, {0, 158, 115, 255}, {204, 121, 167, 255}, {90, 90, 90, 255}}

func plotFormat(path string) string {
	return strings.ToLower(strings.TrimPrefix(filepath.Ext(path), "."))
}

// checkPlot refuses before the sweep what would fail after it.
func (s *sweep) checkPlot() error {
	if s.Plot == "" {
		return nil
	}
	tables := distinct(slices.Concat(s.problems...), func(p problem) [3]any { return [3]any{p.op.name, p.element.name, p.ranks} })
	switch info, err := os.Stat(s.Plot); {
	case !slices.Contains([]string{"svg", "png", "pdf"}, plotFormat(s.Plot)):
		return errors.Errorf("--plot %q: want a name that ends in .svg, .png or .pdf", s.Plot)
	case len(tables) > maxPlotted:
		return errors.Errorf("--plot: a picture holds %d tables, and this sweep has %d", maxPlotted, len(tables))
	case err != nil:
		return errors.Wrapf(unix.Access(filepath.Dir(s.Plot)+"/", unix.W_OK), "--plot %q", s.Plot)
	case info.IsDir():
		return errors.Errorf("--plot %q: that is a directory", s.Plot)
	default:
		return errors.Wrapf(unix.Access(s.Plot, unix.W_OK), "--plot %q", s.Plot)
	}
}

// plot draws each table as two charts, side by side.
func (r *report) plot(path string) error {
	plot.DefaultFont = font.Font{Typeface: "Liberation", Variant: "Sans"}
	var charts [][]*plot.Plot
	for _, first := range distinct(r.Rows, r.titleOf) {
		title := r.titleOf(first)
		rows := slices.DeleteFunc(slices.Clone(r.Rows), func(other row) bool { return r.titleOf(other) != title })
		slices.SortFunc(rows, func(a, b row) int { return int(a.Bytes - b.Bytes) })
		latency, err := r.chart(rows, func(one result) float64 { return one.Time })
		if err != nil {
			return err
		}
		bandwidth, err := r.chart(rows, func(one result) float64 { return one.BusBW })
		if err != nil {
			return err
		}
		latency.Title.Text, latency.Y.Label.Text = title, "µs a call (lower is better)"
		latency.Y.Scale, latency.Y.Tick.Marker = plot.LogScale{}, plot.LogTicks{Prec: -1}
		latency.Y.Min, latency.Y.Max = math.Pow(10, math.Floor(math.Log10(latency.Y.Min))), math.Pow(10, math.Floor(math.Log10(latency.Y.Max))+1)
		bandwidth.Title.Text, bandwidth.Y.Label.Text = r.CPU, "bus bandwidth in GB/s (higher is better)"
		if r.GPU != "" {
			bandwidth.Title.Text = r.GPU
		}
		bandwidth.Y.Min, bandwidth.Y.Max = 0, bandwidth.Y.Max*1.05
		charts = append(charts, []*plot.Plot{latency, bandwidth})
	}

	canvas, err := draw.NewFormattedCanvas(13*vg.Inch, vg.Length(len(charts))*4*vg.Inch, plotFormat(path))
	if err != nil {
		return errors.WithStack(err)
	}
	page, gap := draw.New(canvas), vg.Inch/5
	page.SetColor(color.White)
	page.Fill(page.Path())
	tiles := draw.Tiles{Rows: len(charts), Cols: 2, PadX: gap, PadY: gap, PadTop: gap / 2, PadBottom: gap / 2, PadLeft: gap / 2, PadRight: gap}
	for i, places := range plot.Align(charts, tiles, page) {
		charts[i][0].Draw(places[0])
		charts[i][1].Draw(places[1])
	}
	var picture bytes.Buffer
	_, err = canvas.WriteTo(&picture)
	if err == nil {
		err = os.WriteFile(path, picture.Bytes(), 0o666) //nolint:gosec // the umask decides
	}
	return errors.Wrap(err, "--plot")
}

// chart has a line for each implementation. Its x is the base-2 logarithm of the size.
func (r *report) chart(rows []row, value func(result) float64) (*plot.Plot, error) {
	p := plot.New()
	p.Title.TextStyle.Font.Size, p.Legend.Top, p.Legend.Left = 10, true, true
	grid := plotter.NewGrid()
	grid.Vertical.Color, grid.Horizontal.Color = color.Gray{225}, color.Gray{225}
	p.Add(grid)
	for i, c := range r.Implementations {
		var points plotter.XYs
		for _, one := range rows {
			if j := slices.IndexFunc(one.Results, func(one result) bool { return one.Name == c.Name }); j >= 0 {
				points = append(points, plotter.XY{X: math.Log2(float64(max(one.Bytes, 1))), Y: value(one.Results[j])})
			}
		}
		if points == nil {
			continue
		}
		line, dots, err := plotter.NewLinePoints(points)
		if err != nil {
			return nil, errors.WithStack(err)
		}
		line.Color, dots.Color, line.Width, dots.Shape = colours[i%len(colours)], colours[i%len(colours)], 1.5, draw.CircleGlyph{}
		p.Add(line, dots)
		p.Legend.Add(c.Name, line, dots)
	}
	least, most := bits.Len64(uint64(max(rows[0].Bytes, 1)))-1, bits.Len64(uint64(max(rows[len(rows)-1].Bytes, 2)-1))
	var ticks plot.ConstantTicks
	for power := least; power <= most; power += (most-least)/10 + 1 {
		ticks = append(ticks, plot.Tick{Value: float64(power), Label: formatSize(1 << power)})
	}
	p.X.Min, p.X.Max, p.X.Tick.Marker = float64(least)-0.3, float64(most)+0.3, ticks
	return p, nil
}
