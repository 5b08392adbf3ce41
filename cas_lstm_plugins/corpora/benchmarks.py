"""The published benchmarks with the names of their suites, and what the items of any suite have in common."""

from dataclasses import dataclass

BLIMP = "BLiMP"
SYNTAXGYM = "SyntaxGym"
MARVIN_LINZEN = "Marvin and Linzen"
ZORRO = "Zorro"
TABLES = "Tables"

_BLIMP = """
    adjunct_island anaphor_gender_agreement anaphor_number_agreement animate_subject_passive animate_subject_trans
    causative complex_NP_island coordinate_structure_constraint_complex_left_branch
    coordinate_structure_constraint_object_extraction determiner_noun_agreement_1 determiner_noun_agreement_2
    determiner_noun_agreement_irregular_1 determiner_noun_agreement_irregular_2 determiner_noun_agreement_with_adj_2
    determiner_noun_agreement_with_adj_irregular_1 determiner_noun_agreement_with_adj_irregular_2
    determiner_noun_agreement_with_adjective_1 distractor_agreement_relational_noun
    distractor_agreement_relative_clause drop_argument ellipsis_n_bar_1 ellipsis_n_bar_2
    existential_there_object_raising existential_there_quantifiers_1 existential_there_quantifiers_2
    existential_there_subject_raising expletive_it_object_raising inchoative intransitive
    irregular_past_participle_adjectives irregular_past_participle_verbs irregular_plural_subject_verb_agreement_1
    irregular_plural_subject_verb_agreement_2 left_branch_island_echo_question left_branch_island_simple_question
    matrix_question_npi_licensor_present npi_present_1 npi_present_2 only_npi_licensor_present only_npi_scope
    passive_1 passive_2 principle_A_c_command principle_A_case_1 principle_A_case_2 principle_A_domain_1
    principle_A_domain_2 principle_A_domain_3 principle_A_reconstruction regular_plural_subject_verb_agreement_1
    regular_plural_subject_verb_agreement_2 sentential_negation_npi_licensor_present sentential_negation_npi_scope
    sentential_subject_island superlative_quantifiers_1 superlative_quantifiers_2 tough_vs_raising_1
    tough_vs_raising_2 transitive wh_island wh_questions_object_gap wh_questions_subject_gap
    wh_questions_subject_gap_long_distance wh_vs_that_no_gap wh_vs_that_no_gap_long_distance wh_vs_that_with_gap
    wh_vs_that_with_gap_long_distance
"""
_SYNTAXGYM = """
    center_embed center_embed_mod cleft cleft_modifier fgd-embed3 fgd-embed4 fgd_hierarchy fgd_object fgd_pp
    fgd_subject mvrr mvrr_mod nn-nv-rpl npi_orc_any npi_orc_ever npi_src_any npi_src_ever npz_ambig npz_ambig_mod
    npz_obj npz_obj_mod number_orc number_prep number_src reflexive_orc_fem reflexive_orc_masc reflexive_prep_fem
    reflexive_prep_masc reflexive_src_fem reflexive_src_masc subordination subordination_orc-orc subordination_pp-pp
    subordination_src-src
"""
_MARVIN_LINZEN = """
    long_vp_coord npi_across_anim npi_across_inanim obj_rel_across_anim obj_rel_across_inanim
    obj_rel_no_comp_across_anim obj_rel_no_comp_across_inanim obj_rel_no_comp_within_anim
    obj_rel_no_comp_within_inanim obj_rel_within_anim obj_rel_within_inanim prep_anim prep_inanim
    reflexive_sent_comp reflexives_across sent_comp simple_agrmt simple_npi_anim simple_npi_inanim simple_reflexives
    subj_rel vp_coord
"""
_ZORRO = """
    agreement_determiner_noun-across_1_adjective agreement_determiner_noun-between_neighbors
    agreement_subject_verb-across_prepositional_phrase agreement_subject_verb-across_relative_clause
    agreement_subject_verb-in_question_with_aux agreement_subject_verb-in_simple_question
    anaphor_agreement-pronoun_gender argument_structure-dropped_argument argument_structure-swapped_arguments
    argument_structure-transitive binding-principle_a case-subjective_pronoun ellipsis-n_bar
    filler-gap-wh_question_object filler-gap-wh_question_subject irregular-verb island-effects-adjunct_island
    island-effects-coordinate_structure_constraint local_attractor-in_question_with_aux
    npi_licensing-matrix_question npi_licensing-only_npi_licensor quantifiers-existential_there
    quantifiers-superlative
"""

BLIMP_SUITES = _BLIMP.split()
SYNTAXGYM_SUITES = _SYNTAXGYM.split()
MARVIN_LINZEN_SUITES = _MARVIN_LINZEN.split()
ZORRO_SUITES = _ZORRO.split()


@dataclass(frozen=True, kw_only=True)
class Item:
    """One thing that a model gets right or wrong."""

    benchmark: str
    suite: str
    phenomenon: str
    place: str  # the file, and the line or item, for messages
