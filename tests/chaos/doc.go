// Package chaos has only tests. They kill, stop, abort or cut off real processes at random moments, and check the
// survivors' results and errors against a model.
//
// A seed decides the whole scenario (scenario_test.go), so a failure can be repeated. The test binary starts copies of
// itself as the ranks (rank_test.go), and owns those processes and their network namespaces.
//
// Start at TestCampaign in campaign_test.go.
package chaos
